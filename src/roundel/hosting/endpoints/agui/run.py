"""POST: one AG-UI run."""

from msgspec import json

from roundel.agents.session import Session
from roundel.agents.turn import led_to
from roundel.chat.announcer import Announcer
from roundel.chat.exchange import Request
from roundel.chat.messages import Media, Message, Text, ToolResult, labelled_data
from roundel.chat.options import NO_OPTIONS, ChatOptions, ToolSpec
from roundel.chat.updates import Notice, StateChanged, Update
from roundel.errors import RequestError
from roundel.hosting.endpoints.agui.reconcile import reconcile
from roundel.hosting.endpoints.agui.rejoin import RecentFeeds, follow_queued, new_writer, replay
from roundel.hosting.gate import Visit
from roundel.hosting.limits import Limits, invalid
from roundel.hosting.runs import Run
from roundel.tools.tool import VALID_NAME
from roundel.wire.agui_events import EventWriter
from roundel.wire.agui_messages import InputMessage, RunInput, read_answer, read_part

_decoder = json.Decoder(RunInput)


async def run_agent(visit: Visit, *, recent: RecentFeeds, detach: bool) -> None:
    """Everything that can refuse the request comes before the stream begins."""
    await visit.choose()
    given = await visit.read_json(_decoder)
    _validate(given, visit.gate.limits)
    agent = await visit.agent()
    detach = detach or visit.asks_to_detach
    async with visit.open_run(await visit.store(), given.thread_id, given.run_id) as run:
        session = run.session
        feed = visit.new_feed()
        # A worker can build only a registered agent, and it is the one that numbers the events.
        durable, legacy = None if visit.choice.instance else visit.durable, given.protocol_version is None
        writer = new_writer(feed, given.thread_id, given.run_id, legacy=legacy, numbered=not durable)
        writer.start(given.parent_run_id)
        past = session.history.past_run(given.run_id)
        # A resume that did not finish goes on from what was saved. It cannot repeat anything: its calls were claimed.
        if past and not (given.resume and (past.ending is None or past.ending.status != "finished")):
            await visit.gate.runner.release(run)
            visit.stream(feed)
            _mind_what_the_client_has(writer, session, given)
            return replay(writer, session, past)
        opening: list[Update] = []
        head = session.history.head
        request = await _request(visit, run, given, opening)
        # A worker that was frozen wakes to requests whose clients gave up, retried elsewhere and talked on.
        if session.history.head != head and not detach and await visit.request.is_disconnected():
            raise RequestError(409, "abandoned", "The client left before the run began, so the thread is unchanged.")
        for update in opening:
            writer.emit(update)
        if given.resume:  # a repeated resume is answered from the store
            _mind_what_the_client_has(writer, session, given)
            earlier = led_to(session, request.resume)
            Announcer(writer.emit).announce(earlier)
            writer.known = {*writer.known, *(message.id for message in earlier)}
        del given, opening  # a long transcript need not live as long as its stream
        if not durable:
            run.feed = feed
            recent.share(run.lease.token, feed)
            visit.stream(feed, on_leave=None if detach else run.cancel)
            ending = await run.execute(agent, request, writer.emit)
            writer.end(ending, session.approvals)
            if detach:
                recent.keep(run.lease.token, feed)
            return None
        await durable.accept(visit.gate, run, request, legacy=legacy)
    return await follow_queued(visit, run, feed, writer, recent)


def _mind_what_the_client_has(writer: EventWriter, session: Session, given: RunInput) -> None:
    """Stored messages are about to be sent again. Skip those that the client has, and mend any that it has half of."""
    theirs = {message.id: message.content or "" for message in given.messages}
    ours = session.history.branch
    writer.known = theirs.keys()
    stored = set(session.history.on_branch)
    has_input = any(m.role == "user" and m.id not in stored for m in given.messages)  # a snapshot would delete it
    if not has_input and any(m.role == "assistant" and theirs.get(m.id, m.text) != m.text for m in ours):
        writer.snapshot(ours)
        writer.known = stored


def _validate(given: RunInput, limits: Limits) -> None:
    limits.check_id("threadId", given.thread_id)
    limits.check_id("runId", given.run_id)
    if given.parent_run_id:
        limits.check_id("parentRunId", given.parent_run_id)
    limits.check_counts(messages=len(given.messages), tools=len(given.tools or ()))
    for index, message in enumerate(given.messages):
        if not (0 < len(message.id) <= limits.id_length and message.id.isprintable()):
            limits.check_id(f"messages[{index}].id", message.id)
        if type(message.content) not in (str, list) and message.role not in ("assistant", "activity"):
            raise invalid(f"messages[{index}].content must be a string or a list of parts.")
        if message.role == "tool":
            limits.check_id(f"messages[{index}].toolCallId", message.tool_call_id or "")
    for index, tool in enumerate(given.tools or ()):
        if not VALID_NAME.fullmatch(tool.name):
            raise invalid(f"tools[{index}].name must have 1 to 64 letters, digits, _ or -.")
    for index, entry in enumerate(given.resume or ()):
        limits.check_id(f"resume[{index}].interruptId", entry.interrupt_id)


async def _request(visit: Visit, run: Run, given: RunInput, opening: list[Update]) -> Request:
    """The agent's request. What the client should be told first goes into `opening`."""
    session, notices = run.session, list[Notice]()
    messages = [
        Message(m.role, m.content, m.id)  # type: ignore[arg-type]
        if type(m.content) is str and m.role != "tool"
        else await _message_with_parts(visit, m, notices)
        for m in reconcile(session, given.messages, resuming=bool(given.resume))
    ]
    asked = {approval.id: approval for approval in session.approvals}
    entries = {entry.interrupt_id: entry for entry in reversed(given.resume or ())}
    answers = [answer for id, entry in entries.items() if (answer := read_answer(entry, asked.get(id)))]
    repeated = {id for id in entries if session.get(f"resumed/{id}") is not None and id not in asked}
    if entries.keys() - asked.keys() - repeated:
        notices.append(Notice("unknown_interrupt", "An answer was ignored: its interrupt is not open."))
    opening += notices
    # A repeated request's state is from before the approved call, whose changes it must not undo.
    opening += _adopt_state(session, None if repeated else given.state)

    run.hosted.context = [{"description": each.description, "value": each.value} for each in given.context or ()]
    run.hosted.props = given.forwarded_props
    background = []
    if run.hosted.context:
        background.append(labelled_data("Context from the user's application", run.hosted.context))
    if notes := [m.content for m in given.messages if m.role in ("system", "developer") and m.content]:
        background.append(labelled_data("Notes from the user's application", notes))
    tools = [ToolSpec(tool.name, tool.description or "", tool.parameters) for tool in given.tools or ()]
    return Request(messages, ChatOptions(tools=tools) if tools else NO_OPTIONS, resume=answers, background=background)


def _adopt_state(session: Session, state: object) -> list[Update]:
    """A client's state replaces the stored one. An empty one means that it has none, so it is sent ours."""
    if state is not None and state != {}:
        session.state = state
        session.changed_state()
        return []
    return [] if session.state == {} else [StateChanged(json.decode(json.encode(session.state)))]


async def _message_with_parts(visit: Visit, given: InputMessage, notices: list[Notice]) -> Message:
    content = given.content
    read = [read_part(part) for part in content] if isinstance(content, list) else [Text(str(content or ""))]
    parts = await visit.gate.media.admit(read, visit.isolation, notices)
    text = "\n".join(part.text for part in parts if type(part) is Text)
    if given.role == "tool":
        media = tuple(part for part in parts if type(part) is Media)
        result = ToolResult(given.tool_call_id or "", text or given.error or "", bool(given.error), media)
        return Message("tool", [result], given.id)
    return Message("user", parts, given.id) if given.role == "user" else Message("assistant", text, given.id)
