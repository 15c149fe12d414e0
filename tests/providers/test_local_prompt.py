from hypothesis import given
from hypothesis import strategies as st

from roundel import ChatOptions, Message, ReplyBuilder, Request, ToolCall, ToolResult
from roundel.providers.local_prompt import CALL, ReplyReader, transcript

prose = st.lists(st.sampled_from(["a", " ", "<", "<ca", "ll", ">", "<<", "\n", "é"])).map("".join)


def read(text, cuts, *, calls=True, typed=False, reason="stop"):
    updates, places = [], sorted(cut % (len(text) + 1) for cut in cuts)
    reply = ReplyBuilder(Request([]), updates.append)
    reader = ReplyReader(reply, calls=calls, typed=typed)
    for start, end in zip([0, *places], [*places, None], strict=True):
        reader.read(text[start:end])
    reader.close()
    response = reply.finish(reason)
    assert "".join(update.text for update in updates) == response.text
    return response


@given(prose.filter(lambda text: CALL not in text), st.lists(st.integers(0)), st.booleans())
def test_text_and_a_call_are_told_apart_however_the_pieces_fall(text, cuts, has_call):
    response = read(text + (f'{CALL}find {{"q": "a {CALL}b c"}}' if has_call else ""), cuts)
    assert response.text == text
    calls = [(call.name, call.arguments) for call in response.tool_calls]
    assert calls == ([("find", {"q": f"a {CALL}b c"})] if has_call else [])


def test_the_marker_is_only_text_without_tools_or_inside_a_typed_answer():
    text = f'{{"note": "{CALL}find {{}}"}}'
    for response in (read(text, range(30), calls=False), read(text, range(30), typed=True)):
        assert (response.text, response.tool_calls) == (text, [])


def test_a_call_that_was_cut_off_has_no_arguments_to_run_with():
    response = read(f'{CALL}find {{"q": "a', [], reason="length")
    assert response.tool_calls[0].unparsed == '{"q": "a'


def test_turns_alternate_after_one_system_message():
    messages = [
        Message("user", "a"),
        Message("system", "Be kind."),
        Message("user", "b"),
        Message("assistant", [ToolCall("1", "find", {"q": 1})]),
        Message("tool", [ToolResult("1", "found")]),
    ]
    assert transcript(messages, ChatOptions(instructions="Be brief."), []) == [
        ("system", "Be brief.\n\nBe kind."),
        ("user", "a\n\nb"),
        ("assistant", f'{CALL}find {{"q": 1}}'),
        ("user", "Tool result: found"),
    ]
