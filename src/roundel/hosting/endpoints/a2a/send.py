"""SendMessage and SendStreamingMessage: one run of a task."""

import hashlib

from msgspec import UNSET, json, to_builtins
from starlette.responses import Response

from roundel.chat.updates import Notice
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Media, Message, Text, labelled_data
from roundel.errors import RequestError
from roundel.hosting.endpoints.a2a.manage import whole_stream
from roundel.hosting.endpoints.a2a.rpc import Call, invalid_params, protocol_error
from roundel.hosting.endpoints.a2a.stream import TaskStream
from roundel.hosting.endpoints.a2a.tasks import INPUT_REQUIRED, VIA, Note, TaskId, Tasks, final_status, note_of
from roundel.protocols.a2a import messages as wire
from roundel.protocols.a2a.events import write_artifacts
from roundel.protocols.agui.messages import Json
from roundel.runtime.limits import Limits
from roundel.runtime.order import Order, Unable
from roundel.runtime.run import Run
from roundel.runtime.updates import Ended

# Otherwise such a task would read as completed, with no answer.
_UNABLE = Unable(run_tools="which A2A cannot carry. Use AG-UI.")


def no_push_notifications() -> RequestError:
    return protocol_error("push_notification_not_supported", "This server calls no URL. Use SubscribeToTask.")


async def send_message(call: Call, *, detach: bool, streaming: bool) -> Response | None:
    """Everything that can refuse the message comes before the answer begins."""
    visit = call.visit
    params = call.params(wire.SendParams)
    given = params.message
    configuration = params.configuration or wire.Configuration()
    if configuration.task_push_notification_config:
        raise no_push_notifications()
    content_hash = _hash(given.parts)
    id = _task_id(given, content_hash, visit.limits)
    run_id = _run_id(given)
    returns_at_once = configuration.return_immediately and not streaming
    agent = await call.access.agent()
    async with call.access.open_run(id.context, run_id) as run:
        if given.task_id or run.record:
            tasks = await Tasks.of(run.session, id.context)
        else:  # a new task needs nothing of the thread's others
            tasks = Tasks(run.session, id.context, ())
        if run.record:
            order = _repeated_order(run, id, content_hash)
        else:
            order = await _new_order(call, tasks, id, given, content_hash)
        if order is None:
            task = await tasks.write(id, history=configuration.history_length)
            return whole_stream(call, id, task) if streaming else call.result({"task": task})

        order.props = wire.with_integers(params.metadata)
        run.is_detached = detach or returns_at_once or visit.asks_to_detach
        await run.accept(agent, order)
        assert run.record
        tasks = tasks.with_active_run(run.record)
        task = await tasks.write(id, history=configuration.history_length)
        if task.get("history") and not run.record.output_from and not agent.guards:  # its words are not stored yet
            task["history"][-1]["parts"] = to_builtins([part for part in given.parts if not part.raw])

        if streaming:
            stream = TaskStream(call, id, task, run_id)
            for code, message in tasks.notices(id):
                stream.writer.emit(Notice(code, message))
            run.when_saved(lambda: visit.stream(run.feed, stream.encode, run.reader_left))
        elif returns_at_once:
            run.when_saved(lambda: visit.answer(call.result({"task": task})))
        else:
            with visit.waiting_for(run):
                ended = await run.finish()
                return call.result({"task": _ended_task(task, id, run_id, ended)})
        await run.finish()
        return None


def _run_id(given: wire.UserMessage) -> str:
    """It follows from the message's id, so that a message that is sent again finds its run."""
    return f"a2a-{_hash(given.message_id)}"


def _ended_task(task: Json, id: TaskId, run_id: str, ended: Ended) -> Json:
    artifacts = [*task["artifacts"], *write_artifacts(ended.response.messages)]
    by_id = {artifact["artifactId"]: artifact for artifact in artifacts}
    return task | {"artifacts": list(by_id.values()), "status": final_status(id, run_id, ended)}


def _task_id(given: wire.UserMessage, content_hash: str, limits: Limits) -> TaskId:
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
    context = given.context_id or _hash([given.message_id, content_hash])
    return TaskId(_hash(given.message_id), context)


def _repeated_order(run: Run, id: TaskId, content_hash: str) -> Order | None:
    """What to do for a message that was run before.

    Usually nothing. But if it answered approvals, and its run broke off as the thread's last, that run goes on.
    """
    record = run.record
    assert record
    note = note_of(record)
    if note is None or note.task != id.name or note.content != content_hash:
        raise invalid_params("message.messageId was already used for another message in this context.")
    if record.may_go_on(resumes=bool(note.answers)) and run.session.history.entries[-1].run == record.id:
        return Order(resume=note.answers, unable=_UNABLE, via=VIA, note=note)
    return None


async def _new_order(call: Call, tasks: Tasks, id: TaskId, given: wire.UserMessage, content_hash: str) -> Order:
    asked = {}
    if given.task_id:
        if tasks.state(id) != INPUT_REQUIRED:
            problem = "This task has ended. Send the message with only its contextId."
            raise protocol_error("unsupported_operation", problem)
        asked = {approval.id: approval for approval in tasks.session.approvals}
    notices: list[Notice] = []
    answers, rest = _answers_and_rest(given, asked, notices)
    parts = await call.visit.gate.media.admit(map(_read_part, rest), call.access, notices)
    messages = []
    if parts:
        text = parts[0].text if len(parts) == 1 and type(parts[0]) is Text else None
        # The thread's message has the run's id, by which a task's history finds it.
        messages.append(Message("user", text or parts, _run_id(given)))
    noted = [(notice.code, notice.message) for notice in notices]
    note = Note(id.name, content_hash, answers, _for_history(given, id), noted)
    return Order(messages, answers, unable=_UNABLE, via=VIA, note=note)


def _answers_and_rest(
    given: wire.UserMessage, asked: dict[str, Approval], notices: list[Notice]
) -> tuple[list[Answer], list[wire.Part]]:
    """A message's answers to the approvals that were `asked`, and its other parts."""
    attempts: dict[str, Json] = {}
    rest = []
    for part in given.parts:
        approval_id = wire.answered_id(part)
        if approval_id:
            attempts.setdefault(approval_id, part.data)  # the first counts
        elif part.text != "":
            rest.append(part)
    if attempts:
        if not given.task_id:
            raise invalid_params("An answer to an approval needs message.taskId.")
        return _read_answers(attempts, asked, notices), rest
    if not rest:
        raise invalid_params("message.parts has no content.")
    if len(asked) == len(rest) == 1 and rest[0].text:
        [only] = asked.values()  # any client can answer a question for text with text, but words are never a yes
        if only.schema is not None and only.schema.get("type", "string") == "string":
            return [only.answer(rest[0].text)], []
    return [], rest


def _read_answers(attempts: dict[str, Json], asked: dict[str, Approval], notices: list[Notice]) -> list[Answer]:
    read = [wire.read_answer(data, asked[id]) for id, data in attempts.items() if id in asked]
    answers = [answer for answer in read if answer]
    if len(answers) < len(attempts):
        notices.append(Notice("unknown_interrupt", "An answer was ignored: it is incomplete, or nothing waits for it."))
    return answers


def _read_part(part: wire.Part) -> Text | Media | None:
    if part.text is None and part.data is not UNSET:
        return Text(labelled_data("Sent by the user's application", wire.with_integers(part.data)).text)
    return wire.read_part(part)


def _for_history(given: wire.UserMessage, id: TaskId) -> Json:
    """The message for the task's `history`, with only its answers.

    Its words are added later from the thread, which has them as middleware let them through.
    """
    answers = [part for part in given.parts if wire.answered_id(part)]
    ids = {"messageId": given.message_id, "taskId": str(id), "contextId": id.context}
    return {**ids, "role": given.role, "parts": to_builtins(answers)}


def _hash(value: object) -> str:
    return hashlib.sha256(json.encode(value, order="sorted")).hexdigest()[:32]
