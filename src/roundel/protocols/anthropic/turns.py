"""Writes a conversation as the turns of Anthropic's Messages API."""

from collections.abc import Sequence
from itertools import pairwise

from roundel.content.messages import Media, Message, Part, ProviderStep, Reasoning, Text, ToolCall, ToolResult
from roundel.protocols.prompt import Json, wire_id, wire_name

THINKING = ("thinking", "redacted_thinking")
_CALL_IDS = r"[A-Za-z0-9_-]{1,64}"


def turns_of(messages: Sequence[Message], issuer: str) -> list[Json]:
    """Alternating turns, so that all the results of one reply share a turn, ahead of any text."""
    turns: list[Json] = []
    has_steps = False
    for message in messages:
        if message.role == "system":
            continue
        content = message.content
        if message.citations:
            blocks = _cited_blocks(message, issuer)
        elif isinstance(content, str):
            blocks = _text_blocks(content)
        else:
            blocks = _blocks(content, issuer)
        if not isinstance(content, str) and ProviderStep in map(type, content):
            has_steps = True
        role = "assistant" if message.role == "assistant" else "user"
        _add(turns, role, blocks)
    if has_steps:
        return _with_steps_paired(turns)
    return turns


def _add(turns: list[Json], role: str, blocks: list[Json]) -> None:
    if turns and turns[-1]["role"] == role:
        turns[-1]["content"] += blocks
    elif blocks:
        turns.append({"role": role, "content": blocks})


def start_of_exchange(turns: list[Json]) -> int:
    """The place of the user's latest question. All after it is the model's work on that question."""
    for place in reversed(range(len(turns))):
        turn = turns[place]
        if turn["role"] == "user" and turn["content"][0]["type"] != "tool_result":
            return place
    return 0


def drop_earlier_thinking(turns: list[Json]) -> None:
    """Leave thinking only in the exchange that is under way."""
    for turn in turns[: start_of_exchange(turns)]:
        turn["content"] = [block for block in turn["content"] if block["type"] not in THINKING]


def _with_steps_paired(turns: list[Json]) -> list[Json]:
    """Leave out each use of a server's tool that lacks its result, and each result that lacks its use.

    The API refuses those, except for a use in its latest reply, which it will now finish.
    """
    if not turns:
        return turns
    ends_in_results = all(block["type"] == "tool_result" for block in turns[-1]["content"])
    latest_reply = turns[-2:] if ends_in_results else turns[-1:]
    answered = {block["tool_use_id"] for turn in turns for block in turn["content"] if _is_step_result(block)}
    whole_steps = (_step_uses(turns) & answered) | _step_uses(latest_reply)

    def is_accepted(block: Json) -> bool:
        if _is_step_use(block):
            return block["id"] in whole_steps
        return not _is_step_result(block) or block["tool_use_id"] in whole_steps

    paired: list[Json] = []
    for turn in turns:
        kept = [block for block in turn["content"] if is_accepted(block)]
        _add(paired, turn["role"], _without_last_thinking(kept))
    return paired


def _step_uses(turns: list[Json]) -> set[str]:
    return {block["id"] for turn in turns for block in turn["content"] if _is_step_use(block)}


def _is_step_use(block: Json) -> bool:
    return "id" in block and block["type"] != "tool_use"


def _is_step_result(block: Json) -> bool:
    return "tool_use_id" in block and block["type"] != "tool_result"


def _cited_blocks(message: Message, issuer: str) -> list[Json]:
    """A reply's blocks as they came: each span of text that has citations is a block of its own."""
    citations_by_span: dict[tuple[int, int], list[Json]] = {}
    for citation in message.citations:
        # One that points into a document would be refused once that document has left the prompt.
        if citation.provider == issuer and citation.span and "encrypted_index" in citation.opaque:
            citations_by_span.setdefault(citation.span, []).append(citation.opaque)
    cuts = sorted({cut for span in citations_by_span for cut in span})
    text = message.text
    blocks: list[Json] = []
    part_start = 0
    for part in message.parts:
        if not isinstance(part, Text):
            blocks += _blocks_of_part(part, issuer)
            continue
        part_end = part_start + len(part.text)
        inner_cuts = [cut for cut in cuts if part_start < cut < part_end]
        for start, end in pairwise([part_start, *inner_cuts, part_end]):
            for block in _text_blocks(text[start:end]):
                if (start, end) in citations_by_span:
                    block["citations"] = citations_by_span[start, end]
                blocks.append(block)
        part_start = part_end
    return _without_last_thinking(blocks)


def _blocks(parts: Sequence[Part], issuer: str) -> list[Json]:
    return _without_last_thinking([block for part in parts for block in _blocks_of_part(part, issuer)])


def _without_last_thinking(blocks: list[Json]) -> list[Json]:
    while blocks and blocks[-1]["type"] in THINKING:  # a turn may not end in thinking
        blocks.pop()
    return blocks


def _blocks_of_part(part: Part, issuer: str) -> list[Json]:
    """One block, or none for a part that this server would refuse."""
    if isinstance(part, Text):
        return _text_blocks(part.text)
    if isinstance(part, ToolCall):
        id = wire_id(part.id, _CALL_IDS)
        return [{"type": "tool_use", "id": id, "name": wire_name(part.name), "input": part.arguments}]
    if isinstance(part, ToolResult):
        return [_result_block(part)]
    if isinstance(part, Media):
        return [_media_block(part)]
    if part.provider != issuer or not part.opaque:
        return []
    if isinstance(part, Reasoning) and part.opaque["type"] == "thinking":
        return [{**part.opaque, "thinking": part.text}]
    return [dict(part.opaque)]


def _text_blocks(text: str) -> list[Json]:
    if not text.strip():  # blank text is refused
        return []
    return [{"type": "text", "text": text}]


def _result_block(result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": wire_id(result.call_id, _CALL_IDS)}
    content = _text_blocks(result.content)
    if result.is_error and not content:
        content = _text_blocks("The tool failed.")
    content += map(_media_block, result.media)
    if content:
        block["content"] = content
    if result.is_error:
        block["is_error"] = True
    return block


def _media_block(media: Media) -> Json:
    return {"type": "image" if media.kind == "image" else "document", "source": _source(media)}


def _source(media: Media) -> Json:
    if media.data:
        return {"type": "base64", "media_type": media.media_type, "data": media.data}
    if media.url:
        return {"type": "url", "url": media.url}
    return {"type": "file", "file_id": media.file_id}
