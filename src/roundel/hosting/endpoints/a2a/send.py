"""SendMessage and SendStreamingMessage: one run of a task."""

import hashlib
import time
from collections.abc import Callable
from typing import Any

from msgspec import UNSET, Struct, json, to_builtins
from starlette.responses import Response as HttpResponse

from roundel.agents.agent import Agent
from roundel.chat.approvals import Answer, Approval
from roundel.chat.exchange import Request, Response
from roundel.chat.messages import Media, Message, Text, labelled_data
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit, Notice
from roundel.errors import RequestError
from roundel.hosting.endpoints.a2a.live import Broadcast
from roundel.hosting.endpoints.a2a.rpc import Call, invalid_params, protocol_error
from roundel.hosting.endpoints.a2a.tasks import INPUT_REQUIRED, Record, TaskId, Tasks, failed_status
from roundel.hosting.gate import Visit
from roundel.hosting.runs import Run, failed
from roundel.protocols.a2a import messages as wire
from roundel.protocols.agui.messages import Json
from roundel.runtime.limits import Limits
from roundel.sessions.history import Ending


class _Seen(Struct):
    """A message that was run, so that the same one again is not."""

    task: str
    content: str
    answers: list[Answer]


def no_push_notifications() -> RequestError:
    return protocol_error("push_notification_not_supported", "This server calls no URL. Use SubscribeToTask.")


async def send_message(call: Call, *, live: dict[str, Broadcast], detach: bool, streaming: bool) -> HttpResponse | None:
    """Everything that can refuse the message comes before the answer begins."""
    visit, params = call.visit, call.params(wire.SendParams)
    given, wanted = params.message, params.configuration or wire.Configuration()
    if wanted.task_push_notification_config:
        raise no_push_notifications()
    content = _digest(given.parts)
    id, run_id = _task_id(given, content, visit.gate.limits), f"a2a-{_digest(given.message_id)}"
    early = wanted.return_immediately and not streaming
    detach = detach or early or visit.asks_to_detach
    agent = await visit.agent()
    async with visit.open_run(await visit.store(), id.context, run_id) as run:
        request = await _request(visit, run, id, given, content)
        broadcast = Broadcast()

        def answer(task: Json) -> None:
            if streaming:
                feed = visit.new_feed()
                broadcast.join(writer := call.writer(feed, task))
                for code, message in Tasks(run.session, id.context).get(id).notices:
                    writer.emit(Notice(code, message))
                visit.stream(feed, on_leave=(lambda: broadcast.leave(writer)) if detach else run.cancel)
            elif early:
                visit.answer(call.result({"task": task}))

        if request is None:
            await visit.gate.runner.release(run)
            answer(task := Tasks(run.session, id.context).write(id, history=wanted.history_length))
            broadcast.end(task["status"])
            return call.result({"task": task})
        run.hosted.props = wire.with_integers(params.metadata)
        watcher = None if detach or streaming else visit.cancel_on_disconnect(run)
        live[run.lease.token] = broadcast
        try:
            task = await _execute(run, agent, request, id, wanted.history_length, broadcast, answer)
        finally:
            live.pop(run.lease.token).closed.set_result(None)
            if watcher:
                watcher.cancel()
        return None if streaming else call.result({"task": task})


async def _execute(
    run: Run,
    agent: Agent,
    request: Request,
    id: TaskId,
    history: int | None,
    broadcast: Broadcast,
    answer: Callable[[Json], None],
) -> Json:
    """Run the task, and return it as it ends. `answer` is called once, as soon as any worker could find the task."""
    session, answered = run.session, False

    async def track(request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        nonlocal answered
        tasks = Tasks(session, id.context, run.lease.run_id)
        await session.save(sync=False)
        answered = True
        answer(tasks.write(id, history=history))
        record = tasks.get(id)
        try:
            response = await call_next(request, emit)
            record.asked = [approval.id for approval in response.approvals]
            return response
        finally:
            record.updated = time.time()
            tasks.put(id, record)

    def conclude(ending: Ending) -> Ending:
        if ending.pending and not session.approvals:  # otherwise it would read as completed, with no answer
            message = "The agent called a tool that its client must run, which A2A cannot carry. Use AG-UI."
            return failed(RequestError(400, "client_tool_required", message))
        return ending

    ending = await run.execute(agent.use(track), request, broadcast.emit, conclude)
    task = Tasks(session, id.context).write(id, history=history)
    if ending.status == "failed":  # perhaps in the last save, which the session knows nothing of
        task["status"] = failed_status(id, ending, time.time())
    if not answered:
        answer(task)
    broadcast.end(task["status"])
    return task


def _task_id(given: wire.UserMessage, content: str, limits: Limits) -> TaskId:
    limits.check_id("message.messageId", given.message_id)
    if len(given.parts) > limits.messages:
        raise invalid_params(f"message.parts has {len(given.parts):,} items, and the limit is {limits.messages:,}.")
    if given.context_id:
        limits.check_id("message.contextId", given.context_id)
    if given.task_id:
        id = TaskId.read(given.task_id, limits)
        if given.context_id not in ("", id.context):
            raise invalid_params("message.contextId is not the context of message.taskId.")
        return id
    # A new context is named after its message, so that a retry finds the first attempt and does not run again.
    return TaskId(_digest(given.message_id), given.context_id or _digest([given.message_id, content]))


async def _request(visit: Visit, run: Run, id: TaskId, given: wire.UserMessage, content: str) -> Request | None:
    """Record the message in its task, and return the agent's request. None if the message was run before."""
    session, run_id = run.session, run.lease.run_id
    tasks = Tasks(session, id.context)
    if seen := session.get(f"a2a/seen/{run_id}", _Seen):
        if (seen.task, seen.content) != (id.name, content):
            raise invalid_params("message.messageId was already used for another message in this context.")
        # Answers whose run broke off go on from what was saved. Nothing is repeated: their calls were claimed.
        broke_off = seen.answers and tasks.ending(run_id).status != "finished"
        return Request([], resume=seen.answers) if broke_off and tasks.is_last(run_id) else None
    record = tasks.get(id) if given.task_id else Record([])
    if given.task_id and tasks.state(record) != INPUT_REQUIRED:
        raise protocol_error("unsupported_operation", "This task has ended. Send the message with only its contextId.")
    notices = list[Notice]()
    answers, rest = _split(given, {each.id: each for each in session.approvals} if given.task_id else {}, notices)
    parts = await visit.gate.media.admit(map(_read_part, rest), visit.isolation, notices)
    record.runs, record.updated = [*record.runs, run_id], time.time()
    record.notices = [(notice.code, notice.message) for notice in notices]
    tasks.put(id, record)
    session.put(f"a2a/seen/{run_id}", _Seen(id.name, content, answers))
    session.put(f"a2a/messages/{run_id}", _for_history(given, id))
    text = parts[0].text if len(parts) == 1 and type(parts[0]) is Text else None
    return Request([Message("user", text or parts)] if parts else [], resume=answers)


def _split(
    given: wire.UserMessage, asked: dict[str, Approval], notices: list[Notice]
) -> tuple[list[Answer], list[wire.Part]]:
    """A message's answers, and its other parts."""
    meant = {id: part.data for part in reversed(given.parts) if (id := wire.answered_id(part))}
    rest = [part for part in given.parts if not wire.answered_id(part) and part.text != ""]
    if meant and not given.task_id:
        raise invalid_params("An answer to an approval needs message.taskId.")
    if not meant and not rest:
        raise invalid_params("message.parts has no content.")
    answers = [answer for id, data in meant.items() if id in asked and (answer := wire.read_answer(data, asked[id]))]
    if len(answers) < len(meant):
        notices.append(Notice("unknown_interrupt", "An answer was ignored: it is incomplete, or nothing waits for it."))
    if not meant and len(asked) == len(rest) == 1 and rest[0].text:
        [only] = asked.values()  # any client can answer a question for text with text, but words are never a yes
        if only.schema is not None and only.schema.get("type", "string") == "string":
            return [only.answer(rest[0].text)], []
    return answers, rest


def _read_part(part: wire.Part) -> Text | Media | None:
    if part.text is None and part.data is not UNSET:
        return Text(labelled_data("Sent by the user's application", wire.with_integers(part.data)).text)
    return wire.read_part(part)


def _for_history(given: wire.UserMessage, id: TaskId) -> Json:
    """The message as `history` shows it. The thread already has its attachments' bytes."""
    parts = [wire.Part(f"[{part.filename or 'An attachment'}]") if part.raw else part for part in given.parts]
    ids = {"messageId": given.message_id, "taskId": str(id), "contextId": id.context}
    return {**ids, "role": given.role, "parts": to_builtins(parts)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.encode(value, order="sorted")).hexdigest()[:32]
