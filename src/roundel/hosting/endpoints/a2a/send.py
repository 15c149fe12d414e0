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
from roundel.protocols.a2a.events import write_artifact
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
    visit, access, params = call.visit, call.access, call.params(wire.SendParams)
    given, wanted = params.message, params.configuration or wire.Configuration()
    if wanted.task_push_notification_config:
        raise no_push_notifications()
    content = _digest(given.parts)
    id, run_id = _task_id(given, content, visit.limits), f"a2a-{_digest(given.message_id)}"
    is_early = wanted.return_immediately and not streaming
    agent = await access.agent()
    async with access.open_run(id.context, run_id) as run:
        session = run.session
        is_new_task = not given.task_id and run.record is None
        tasks = Tasks(session, id.context, ()) if is_new_task else await Tasks.of(session, id.context)
        order = _repeated_order(run, id, content) if run.record else await _new_order(call, tasks, id, given, content)
        if order is None:
            task = await tasks.write(id, history=wanted.history_length)
            return whole_stream(call, id, task) if streaming else call.result({"task": task})
        order.props = wire.with_integers(params.metadata)
        run.is_detached = detach or is_early or visit.asks_to_detach
        await run.accept(agent, order)
        assert run.record
        tasks = tasks.with_run(run.record, is_active=True)
        task = await tasks.write(id, history=wanted.history_length)
        if task.get("history") and not run.record.output_from and not agent.guards:  # its words are not stored yet
            task["history"][-1]["parts"] = to_builtins([part for part in given.parts if not part.raw])
        if streaming:
            stream = TaskStream(call, id, task, run_id)
            for code, message in tasks.notices(id):
                stream.writer.emit(Notice(code, message))
            run.when_saved(lambda: visit.stream(run.feed, stream.encode, run.reader_left))
        elif is_early:
            run.when_saved(lambda: visit.answer(call.result({"task": task})))
        else:
            with visit.waiting_for(run):
                return call.result({"task": _ended_task(task, id, run_id, await run.finish())})
        await run.finish()
        return None


def _ended_task(task: Json, id: TaskId, run_id: str, ended: Ended) -> Json:
    artifacts = {artifact["artifactId"]: artifact for artifact in task["artifacts"]}
    artifacts |= {each.id: artifact for each in ended.response.messages if (artifact := write_artifact(each))}
    status = final_status(id, run_id, ended)
    return task | {"artifacts": list(artifacts.values()), "status": status}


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


def _repeated_order(run: Run, id: TaskId, content: str) -> Order | None:
    """For a message that was run before: None, unless it has answers whose run broke off and was the thread's last."""
    record = run.record
    note = note_of(record) if record else None
    if record is None or note is None or (note.task, note.content) != (id.name, content):
        raise invalid_params("message.messageId was already used for another message in this context.")
    if record.may_go_on(resumes=bool(note.answers)) and run.session.history.entries[-1].run == record.id:
        return Order(resume=note.answers, unable=_UNABLE, via=VIA, note=note)
    return None


async def _new_order(call: Call, tasks: Tasks, id: TaskId, given: wire.UserMessage, content: str) -> Order:
    if given.task_id and tasks.state(id) != INPUT_REQUIRED:
        raise protocol_error("unsupported_operation", "This task has ended. Send the message with only its contextId.")
    notices: list[Notice] = []
    asked = {approval.id: approval for approval in tasks.session.approvals} if given.task_id else {}
    answers, rest = _split(given, asked, notices)
    parts = await call.visit.gate.media.admit(map(_read_part, rest), call.access.isolation, notices)
    note = Note(id.name, content, answers, _for_history(given, id), [(each.code, each.message) for each in notices])
    text = parts[0].text if len(parts) == 1 and type(parts[0]) is Text else None
    # The thread's message has the run's id, by which a task's history finds it.
    messages = [Message("user", text or parts, f"a2a-{_digest(given.message_id)}")] if parts else []
    return Order(messages, answers, unable=_UNABLE, via=VIA, note=note)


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
    """The message as `history` shows it, with only its answers. Its words are those that middleware lets through."""
    answers = [part for part in given.parts if wire.answered_id(part)]
    ids = {"messageId": given.message_id, "taskId": str(id), "contextId": id.context}
    return {**ids, "role": given.role, "parts": to_builtins(answers)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.encode(value, order="sorted")).hexdigest()[:32]
