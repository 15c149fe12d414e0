from hypothesis import given
from hypothesis import strategies as st

from roundel import ChatOptions, Message, ReplyBuilder, Request, ToolCall, ToolResult, ToolSpec
from roundel.providers.local_prompt import ActionReader, transcript, usable_tools

FIND = ToolSpec("find")


def read(text, cuts, reason="stop"):
    updates, places = [], sorted(cut % (len(text) + 1) for cut in cuts)
    reply = ReplyBuilder(Request([]), updates.append)
    reader = ActionReader(reply)
    for start, end in zip([0, *places], [*places, None], strict=True):
        reader.read(text[start:end])
    response = reply.finish(reason)
    assert "".join(update.text for update in updates) == response.text
    return response


def exchange(query, result="found"):
    return [Message("assistant", [ToolCall("1", "find", {"q": query})]), Message("tool", [ToolResult("1", result)])]


@given(st.lists(st.integers(0)))
def test_words_and_calls_are_told_apart_however_the_pieces_fall(cuts):
    said = read("Action: say: Write\nAction: find {}", cuts)
    assert (said.text, said.tool_calls) == ("Write\nAction: find {}", [])
    called = read('Action: say {"q": "a b"}', cuts)
    assert (called.text, [(call.name, call.arguments) for call in called.tool_calls]) == ("", [("say", {"q": "a b"})])


def test_a_call_that_was_cut_off_has_no_arguments_to_run_with():
    assert read('Action: find {"q": "a', [], "length").tool_calls[0].unparsed == '{"q": "a'


def test_only_the_same_call_with_the_same_result_counts_as_a_loop():
    assert not usable_tools([FIND], None, exchange(1) + exchange(1))
    assert usable_tools([FIND], None, exchange(1) + exchange(2))
    assert usable_tools([FIND], None, exchange(1, "pending") + exchange(1))


def test_turns_alternate_after_one_system_message():
    messages = [Message("user", "a"), Message("system", "Be kind."), Message("user", "b"), *exchange(1)]
    assert transcript(messages, ChatOptions(instructions="Be brief."), []) == [
        ("system", "Be brief.\n\nBe kind."),
        ("user", "a\n\nb"),
        ("assistant", 'Action: find {"q": 1}'),
        ("user", "Tool result: found"),
    ]
