"""A `<think>` block that the server left in the text."""

import pytest

from roundel import ChatOptions, as_agent
from roundel.chat.updates import ReasoningDelta, TextDelta
from roundel.content.messages import Reasoning
from tests.providers.upstream import Chat, Messages, Responses, upstream

REPLIES = [
    ("<think>\nIs 1 < 2? </thin\n</think>\n\nYes.", "Is 1 < 2? </thin\n", "Yes."),
    ("\n<think>\n\n</think>\n\nYes <think>a</think>", "", "Yes <think>a</think>"),
    ("The <think> tag ends in </think>.", "", "The <think> tag ends in </think>."),
    (" <thing>", "", " <thing>"),
    ("<thin", "", "<thin"),
]


def thought_in(reply):
    return "".join(part.text for part in reply.messages[-1].parts if type(part) is Reasoning)


async def streamed(client):
    """The reply, and the thinking and the text that were streamed."""
    async with client.stream("Hi") as stream:
        updates = [update async for update in stream]
        reply = await stream.response()
    thought = "".join(update.delta for update in updates if type(update) is ReasoningDelta)
    text = "".join(update.text for update in updates if type(update) is TextDelta)
    return reply, thought, text


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
@pytest.mark.parametrize(("written", "thought", "text"), REPLIES)
async def test_the_block_is_reasoning_wherever_the_pieces_break(api, written, thought, text):
    ways = [[written], list(written), *([written[:cut], written[cut:]] for cut in range(1, len(written)))]
    async with upstream(*map(api.says, ways)) as server:
        client = server.client(api)
        for _ in ways:
            reply, streamed_thought, streamed_text = await streamed(client)
            assert reply.text == streamed_text == text
            assert thought_in(reply) == streamed_thought == thought


async def test_a_block_that_was_cut_off_is_no_answer():
    async with upstream(Chat.says("<think>Let me see </", ending="length")) as server:
        reply, thought, text = await streamed(server.client(Chat))
    assert thought == "Let me see </"
    assert reply.text == text == ""
    assert reply.finish_reason == "length"


async def test_an_answer_that_only_begins_with_the_tag_is_kept():
    async with upstream(Chat.says("<think> is a tag.")) as server:
        reply = await server.client(Chat).complete("Hi")
    assert reply.text == "<think> is a tag."


async def test_a_stop_sequence_that_the_client_applies_still_ends_the_text():
    async with upstream(Responses.says(list("<think>Hm</think>One. END Two."))) as server:
        reply = await server.client(Responses).complete("Hi", options=ChatOptions(stop=["END"]))
    assert reply.text == "One. "
    assert thought_in(reply) == "Hm"


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
async def test_a_run_goes_on_after_a_call_that_was_thought_about(api):
    def look():
        return "Found"

    first = api.says("<think>\nLook first.\n</think>\n\n", calls=[("c1", "look", "{}")])
    async with upstream(first, api.says("<think>Good.</think>Done.")) as server:
        reply = await as_agent(server.client(api), tools=[look]).run("Go")
    assert reply.text == "Done."
    if api is Chat:
        assert server.bodies[1]["messages"][1]["content"] == "<think>\nLook first.\n</think>\n\n"
