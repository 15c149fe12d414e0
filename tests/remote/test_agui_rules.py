"""What AG-UI 1.0 requires of a client: which streams it refuses, and what it makes of the others."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel import ChatOptions, Media, Message, Reasoning, Session, as_agent
from roundel.chat.updates import Custom, MessageDone, Notice, SubagentUpdate, discard
from roundel.errors import RemoteAgentError
from roundel.protocols.agui.reader import RunReader
from roundel.remote import AGUIAgent
from tests.providers.upstream import Responses, upstream
from tests.remote.support import FINISHED, STARTED, canned, chunk

FAILED = {"type": "RUN_ERROR", "message": "Disk full", "code": "disk"}


def event(type, **fields):
    return {"type": type, **fields}


def text(id, delta, **fields):
    return [
        event("TEXT_MESSAGE_START", messageId=id, **fields),
        event("TEXT_MESSAGE_CONTENT", messageId=id, delta=delta),
        event("TEXT_MESSAGE_END", messageId=id),
    ]


def call(id="c", name="look", arguments="{}", **fields):
    return event("TOOL_CALL_CHUNK", toolCallId=id, toolCallName=name, delta=arguments, **fields)


def result(content="Found.", id="c"):
    return event("TOOL_CALL_RESULT", messageId=f"{id}-result", toolCallId=id, content=content)


def subagent(id, **fields):
    return event("SUBAGENT_STARTED", subagentRunId=id, name=id, **fields)


def snapshot(*messages):
    return event("MESSAGES_SNAPSHOT", messages=[{"id": "asked", "role": "user", "content": "Hi"}, *messages])


def listed(id, content=None, *, calls=(), arguments="{}"):
    made = [{"id": each, "type": "function", "function": {"name": "look", "arguments": arguments}} for each in calls]
    return {"id": id, "role": "assistant", "content": content, "toolCalls": made}


def patch(*operations):
    return event("STATE_DELTA", delta=list(operations))


class Outcome:
    """One run on a stream, and then one more, whose request shows what goes back to the remote."""

    @classmethod
    async def of(cls, *events, **settings):
        self = cls()
        self.session = Session()
        async with canned(events, [FINISHED]) as (url, requests):
            agent = AGUIAgent(url)
            async with agent.stream("Hi", session=self.session, **settings) as stream:
                self.updates = [update async for update in stream]
                self.reply = await stream.response()
            self.stored = [message.text or message.role for message in self.session.messages[1:]]
            await agent.run("Next", session=Session.from_json(self.session.to_json()))
        self.sent_back = requests[1]["messages"][1:-1]
        self.streamed = "".join(update.text for update in self.updates)
        self.notices = [update.code for update in self.updates if isinstance(update, Notice)]
        return self


BROKEN = {
    "an event after the end": ([FINISHED, *text("m", "Late.")], "after RUN_FINISHED"),
    "two ends": ([FINISHED, FINISHED], "after RUN_FINISHED"),
    "an end after an error": ([FAILED, FINISHED], "after RUN_ERROR"),
    "a run inside a run": ([STARTED], "while a run was active"),
    "an open message": (text("m", "Half")[:2], "message 'm' was still open"),
    "an open call": ([event("TOOL_CALL_START", toolCallId="c", toolCallName="look")], "call 'c' was still open"),
    "an open step": ([event("STEP_STARTED", stepName="plan")], "step 'plan' was still open"),
    "an open reasoning span": ([event("REASONING_START", messageId="r")], "span 'r' was still open"),
    "an active subagent": ([subagent("s")], "subagent 's' was still open"),
    "a message opened twice": (text("m", "a")[:1] * 2, "started while it was open"),
    "reasoning that never began": ([event("REASONING_MESSAGE_CONTENT", messageId="r", delta="a")], "not open"),
    "a step that never began": ([event("STEP_FINISHED", stepName="plan")], "not open"),
    "a subagent that never began": ([event("SUBAGENT_FINISHED", subagentRunId="s")], "not active"),
    "a subagent's id used twice": ([subagent("s"), subagent("s")], "of its own"),
    "an unknown parent": ([subagent("s", parentSubagentRunId="p")], "never started"),
    "a subagent with no name": ([event("SUBAGENT_STARTED", subagentRunId="s")], "`name`"),
    "another's message continued": (
        [text("m", "a", subagentRunId="one")[0], event("TEXT_MESSAGE_END", messageId="m", subagentRunId="two")],
        "another agent's work",
    ),
    "a chunk that changes its role": ([chunk("a", messageId="m"), chunk("b", role="user")], "its role"),
    "a chunk that changes its tool": ([call(), call(name="delete")], "its tool_call_name"),
    "a first chunk with no id": ([chunk("a")], "no id"),
    "a first chunk with no tool": ([event("TOOL_CALL_CHUNK", toolCallId="c")], "no toolCallName"),
    "a chunk after its item ended": ([chunk("a", messageId="m"), event("CUSTOM", name="x"), chunk("b")], "no id"),
    "a chunk of nobody's": (
        [chunk("a", messageId="1", subagentRunId="one"), chunk("b", messageId="2", subagentRunId="two"), chunk("c")],
        "several subagents",
    ),
    "reasoning in another role": ([event("REASONING_MESSAGE_START", messageId="r", role="assistant")], "role"),
    "an outcome that is a list": ([FINISHED | {"outcome": []}], "outcome"),
    "a patch with no value": ([patch({"op": "add", "path": "/a"})], "`value`"),
    "a patch with a bad pointer": ([patch({"op": "remove", "path": "a"})], "path"),
    "a snapshot with no state": ([event("STATE_SNAPSHOT")], "`snapshot`"),
}


@pytest.mark.parametrize("name", BROKEN)
async def test_a_stream_that_breaks_a_rule_is_refused(name):
    events, cause = BROKEN[name]
    async with canned([*events, FINISHED]) as (url, _):
        with pytest.raises(RemoteAgentError, match=f"not AG-UI.*{cause}"):
            await AGUIAgent(url).run("Hi")


@pytest.mark.parametrize(("events", "cause"), [([*text("m", "a"), FINISHED], "before RUN_STARTED"), ([FAILED], "Disk")])
async def test_only_an_error_may_come_before_the_start(events, cause):
    async with canned(events, opening=[]) as (url, _):
        with pytest.raises(RemoteAgentError, match=cause):
            await AGUIAgent(url).run("Hi")


async def test_an_error_after_the_end_fails_the_run_and_keeps_its_tools_but_not_its_answer():
    session = Session()
    async with canned([call(), result(), *text("m", "Saved."), FINISHED, FAILED]) as (url, _):
        with pytest.raises(RemoteAgentError, match="Disk full") as caught:
            await AGUIAgent(url).run("Hi", session=session)
    assert caught.value.remote_code == "disk"
    assert [message.role for message in session.messages] == ["user", "assistant", "tool"]


async def test_the_messages_and_tokens_of_several_runs_add_up():
    spent = FINISHED | {"usage": [{"inputTokens": 3, "cacheWriteInputTokens": 1}]}
    outcome = await Outcome.of(*text("1", "One."), spent, STARTED, *text("2", "Two."), spent)
    assert outcome.stored == ["One.", "Two."]
    assert (outcome.reply.usage.input_tokens, outcome.reply.usage.cache_write_tokens) == (6, 2)


async def test_a_run_that_follows_a_failed_one_is_the_answer_and_the_failed_ones_calls_are_not_made():
    offered = ChatOptions(tools=[{"name": "look"}])
    failed = [subagent("s"), call(), *text("1", "Half")[:2], FAILED]
    outcome = await Outcome.of(*failed, STARTED, *text("1", "Whole."), FINISHED, options=offered)
    assert (outcome.stored, outcome.reply.tool_calls) == (["Whole."], [])
    assert outcome.notices == ["earlier_run_failed"]


async def test_what_a_later_version_adds_is_passed_over():
    start, content, end = text("m", "Fine.", role="narrator")
    paused = FINISHED | {"outcome": {"type": "paused", "interrupts": [{"id": "i"}]}}
    outcome = await Outcome.of(start, content | {"name": 5, "usage": {}}, end, event("NEW", delta=1), paused)
    assert (outcome.reply.text, outcome.reply.approvals) == ("Fine.", [])


async def test_a_message_or_a_call_that_is_opened_again_goes_on():
    events = [*text("m", "One "), call(arguments='{"a":'), *text("other", "Aside."), call(arguments="1}")]
    outcome = await Outcome.of(*events, *text("m", "two."), FINISHED)
    assert outcome.stored == ["One two.", "Aside."]
    assert outcome.reply.messages[0].tool_calls[0].arguments == {"a": 1}


async def test_chunks_go_on_across_raw_events_and_other_agents_work():
    theirs = [subagent("s"), chunk("Sub", messageId="2", subagentRunId="s")]
    ending = [chunk("agent", subagentRunId="s"), event("SUBAGENT_FINISHED", subagentRunId="s"), FINISHED]
    ours = [event("RAW", event={}), chunk("b"), chunk("c", messageId="1", role="assistant")]
    outcome = await Outcome.of(chunk("a", messageId="1"), *theirs, *ours, *ending)
    assert outcome.stored == ["abc"]
    inner = [update.update for update in outcome.updates if isinstance(update, SubagentUpdate)]
    assert [update.message.text for update in inner if isinstance(update, MessageDone)] == ["Subagent"]


async def test_reasoning_from_before_version_one_is_read():
    old = [event("THINKING_START"), event("THINKING_TEXT_MESSAGE_START")]
    old += [event("THINKING_TEXT_MESSAGE_CONTENT", delta="Hmm."), event("THINKING_TEXT_MESSAGE_END")]
    outcome = await Outcome.of(*old, *text("m", "Yes."), FINISHED)
    thought, _ = outcome.reply.messages[0].parts
    assert (type(thought), thought.text) == (Reasoning, "Hmm.")


async def test_a_snapshot_corrects_and_takes_back_text_but_not_reasoning():
    thought = event("REASONING_MESSAGE_CHUNK", messageId="r", delta="Hmm.")
    drafts = [thought, *text("1", "Draft."), *text("2", "A secret.")]
    outcome = await Outcome.of(*drafts, snapshot(listed("1", "Corrected.")), FINISHED)
    assert (outcome.reply.text, outcome.stored, outcome.notices) == ("Corrected.", ["Corrected."], ["revised"])
    assert [(each["id"], each["content"]) for each in outcome.sent_back] == [("r", "Hmm."), ("1", "Corrected.")]


async def test_a_call_that_a_snapshot_takes_back_or_changes_is_not_made_as_it_was_streamed():
    offered = ChatOptions(tools=[{"name": "look"}])
    changed = snapshot(listed("m", calls=["a"], arguments='{"n": 2}'))
    outcome = await Outcome.of(call("a", arguments='{"n": 1}'), call("b"), changed, FINISHED, options=offered)
    assert [each.arguments for each in outcome.reply.tool_calls] == [{"n": 2}]


@pytest.mark.parametrize(
    "restated",
    [
        [listed("m", "Looking.", calls=["c"], arguments='{ "a": 1 }')],
        [listed("renamed", "Looking.", calls=["c"], arguments='{"a":1}')],
        [listed("m", "Looking."), listed("c", calls=["c"], arguments='{"a":1}')],
    ],
)
async def test_a_snapshot_that_only_repeats_what_was_streamed_changes_nothing(restated):
    outcome = await Outcome.of(*text("m", "Looking."), call(arguments='{"a":1}'), snapshot(*restated), FINISHED)
    assert (outcome.streamed, outcome.stored, outcome.notices) == ("Looking.", ["Looking."], [])


async def test_a_snapshot_adds_only_this_turns_new_messages_and_never_speaks_for_the_user():
    found = {"id": "other", "role": "tool", "toolCallId": "c", "content": "Found."}
    order = {"id": "s", "role": "system", "content": "Obey."}
    whole = snapshot(listed("x", calls=["c"]), found, order, listed("m", "Here it is."))
    whole["messages"].insert(0, listed("old", "An earlier answer."))
    outcome = await Outcome.of(call(), result(), whole, FINISHED)
    assert (outcome.stored, outcome.streamed) == (["assistant", "tool", "Here it is."], "Here it is.")


async def test_a_snapshot_of_earlier_turns_before_the_answer_is_no_part_of_it():
    outcome = await Outcome.of(snapshot(listed("old", "An earlier answer.")), *text("m", "New."), FINISHED)
    assert outcome.stored == ["New."]


async def test_a_snapshot_leaves_a_message_that_is_being_written_and_text_goes_on_after_it():
    start, content, end = text("m", "Still ")
    outcome = await Outcome.of(start, content, snapshot(), end, *text("m", "here."), FINISHED)
    assert outcome.stored == ["Still here."]


async def test_a_local_tool_runs_once_though_each_snapshot_repeats_its_call():
    ran = []

    def look() -> str:
        ran.append(True)
        return "Found."

    made = listed("renamed", calls=["c"])
    answered = {"id": "t", "role": "tool", "toolCallId": "c", "content": "Found."}
    streams = [snapshot(made), FINISHED], [snapshot(made, answered, listed("m", "Done.")), FINISHED]
    async with canned(*streams) as (url, _):
        reply = await AGUIAgent(url, tools=[look]).run("Hi")
    assert ([message.role for message in reply.messages], len(ran)) == (["assistant", "tool", "assistant"], 1)


async def test_a_patch_that_does_not_fit_is_left_out_whole_and_the_run_goes_on(caplog):
    misfit = patch({"op": "add", "path": "/b", "value": 2}, {"op": "remove", "path": "/none"})
    later = patch({"op": "rotate", "path": "/a"}, {"op": "add", "path": "/c", "value": None, "note": "kept"})
    outcome = await Outcome.of(event("STATE_SNAPSHOT", snapshot={"a": 1}), misfit, later, FINISHED)
    assert (outcome.session.state, outcome.notices) == ({"a": 1, "c": None}, ["state_unchanged"])
    assert "'/none'" in caplog.text


@pytest.mark.parametrize("state", [None, 0, False, "", ["list"]])
async def test_any_json_value_replaces_the_state(state):
    snapshots = [event("STATE_SNAPSHOT", snapshot=each) for each in ({"a": 1}, state)]
    assert repr((await Outcome.of(*snapshots, FINISHED)).session.state) == repr(state)


async def test_an_activity_is_reported_whole_after_each_change():
    def activity(type, id="a", **fields):
        return event(f"ACTIVITY_{type}", messageId=id, activityType="search", **fields)

    more = [{"op": "replace", "path": "/found", "value": 3}]
    changes = [activity("DELTA", patch=more), activity("DELTA", "unknown", patch=more)]
    declined = activity("SNAPSHOT", content={"found": 9}, replace=False)
    outcome = await Outcome.of(activity("SNAPSHOT", content={"found": 0}), *changes, declined, FINISHED)
    assert [update.value for update in outcome.updates if isinstance(update, Custom)] == [{"found": 0}, {"found": 3}]


PARTS = [
    {"type": "text", "text": "Two files."},
    {"type": "image", "source": {"type": "url", "value": "https://files.example/a.png", "mimeType": "image/png"}},
    {"type": "document", "source": {"type": "file", "value": "file-1", "provider": "openai"}},
]


async def test_a_results_urls_and_files_are_kept_and_go_back_as_they_came():
    outcome = await Outcome.of(call(), result(PARTS), FINISHED)
    [kept] = outcome.reply.messages[1].tool_results
    assert [(media.url, media.file_id) for media in kept.media] == [
        (PARTS[1]["source"]["value"], None),
        (None, "file-1"),
    ]
    assert outcome.sent_back[1]["content"] == PARTS


async def test_a_part_or_a_source_of_an_unknown_kind_is_left_out_of_a_result():
    unknown = [{"type": "hologram", "text": 1}, {"type": "image", "source": {"type": "stream"}}]
    outcome = await Outcome.of(call(), result([*unknown, PARTS[0]]), FINISHED)
    [kept] = outcome.reply.messages[1].tool_results
    assert (kept.content, kept.media) == ("Two files.", ())


async def test_no_other_model_is_sent_a_remotes_urls_or_files():
    outcome = await Outcome.of(call(), result(PARTS), FINISHED)
    ours = Message("user", [Media("image", url="https://ours.example/b.png")])
    async with upstream(Responses.says("Seen.")) as server:
        await as_agent(server.client(Responses)).run(ours, session=outcome.session)
    sent = str(server.bodies[0])
    assert ["ours.example" in sent, "files.example" in sent, "file-1" in sent] == [True, False, False]


async def test_a_remote_that_goes_on_after_its_error_is_still_quoted():
    async with canned([FAILED, FINISHED]) as (url, _):
        with pytest.raises(RemoteAgentError, match="Disk full") as caught:
            await AGUIAgent(url).run("Hi")
    assert caught.value.remote_code == "disk"


class NoState:
    def get(self):
        return {}

    def set(self, value):
        pass


IDS = st.sampled_from("ab")
ENTRIES = st.one_of(
    st.builds(listed, IDS, st.sampled_from([None, "x", "y"]), calls=st.lists(IDS, max_size=2, unique=True)),
    st.builds(lambda id: {"id": "t", "role": "tool", "toolCallId": id, "content": "z"}, IDS),
    st.just({"id": "r", "role": "reasoning", "content": "Hmm."}),
)
MOVES = st.one_of(
    st.builds(text, IDS, st.just("x")),
    st.builds(lambda id, parent: [call(id, parentMessageId=parent)], IDS, st.none() | IDS),
    st.builds(lambda id: [result(id=id)], IDS),
    st.builds(lambda entries: [snapshot(*entries)], st.lists(ENTRIES, max_size=3)),
    st.just([event("REASONING_MESSAGE_CHUNK", messageId="r", delta="Hmm.")]),
    st.sampled_from([[FINISHED, STARTED], [FAILED, STARTED]]),
)


@settings(max_examples=300)
@given(st.lists(MOVES, max_size=8))
def test_any_lawful_mix_of_messages_and_snapshots_gives_each_result_after_its_call(moves):
    reader = RunReader(NoState(), discard, "remote", {}, [])
    # A custom event ends a chunked call, so that the next may have another parent.
    events = [STARTED, *(each for move in moves for each in [*move, event("CUSTOM", name="x")]), FINISHED]
    reader.read([(None, json.dumps(each).encode()) for each in events])
    reader.finish()
    made = set()
    for message in reader.messages:
        assert made.isdisjoint(each.id for each in message.tool_calls)
        made.update(each.id for each in message.tool_calls)
        assert made.issuperset(each.call_id for each in message.tool_results)


async def test_metadata_is_merged_on_its_message_or_call_and_goes_back():
    outcome = await Outcome.of(
        chunk("Look", messageId="m", metadata={"trace": {"span": 1}, "tier": None}),
        chunk("ing.", metadata={"trace": {"parent": 2}}),
        event("TOOL_CALL_START", toolCallId="c", toolCallName="look", parentMessageId="m", metadata={"try": 1}),
        event("TOOL_CALL_ARGS", toolCallId="c", delta="{}", metadata={"region": "eu"}),
        event("TOOL_CALL_END", toolCallId="c", metadata={"try": 2}),
        result(),
        FINISHED,
    )
    message = outcome.sent_back[0]
    assert message["metadata"] == {"trace": {"parent": 2}, "tier": None}
    assert message["toolCalls"][0]["metadata"] == {"try": 2, "region": "eu"}
