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
        content = message.content
        if message.role == "system":
            continue
        if message.citations:
            blocks = _cited_blocks(message, issuer)
        elif isinstance(content, str):
            blocks = [{"type": "text", "text": content}] if content.strip() else []
        else:
            blocks = _blocks(content, issuer)
        if not isinstance(content, str):
            has_steps = has_steps or ProviderStep in map(type, content)
        _add(turns, "assistant" if message.role == "assistant" else "user", blocks)
    return _with_steps_paired(turns) if has_steps else turns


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


def without_earlier_thinking(turns: list[Json]) -> list[Json]:
    """The turns with thinking only in the exchange that is under way."""
    start = start_of_exchange(turns)
    for turn in turns[:start]:
        turn["content"] = [block for block in turn["content"] if block["type"] not in THINKING]
    return turns


def _with_steps_paired(turns: list[Json]) -> list[Json]:
    """The API refuses half of a pair, except for a use that its last reply left for it to finish now."""
    used = {block["id"] for turn in turns for block in turn["content"] if _is_use(block)}
    answered = {block["tool_use_id"] for turn in turns for block in turn["content"] if _is_result(block)}
    last = turns[-1]["content"] if turns else []
    still_open = turns[-2:] if all(block["type"] == "tool_result" for block in last) else turns[-1:]
    answered.update(block["id"] for turn in still_open for block in turn["content"] if _is_use(block))
    whole = used & answered
    paired: list[Json] = []
    for turn in turns:
        kept = [block for block in turn["content"] if _step_id(block) is None or _step_id(block) in whole]
        _add(paired, turn["role"], _without_last_thinking(kept))
    return paired


def _is_use(block: Json) -> bool:
    return "id" in block and block["type"] != "tool_use"


def _is_result(block: Json) -> bool:
    return "tool_use_id" in block and block["type"] != "tool_result"


def _step_id(block: Json) -> str | None:
    if _is_use(block):
        return str(block["id"])
    return str(block["tool_use_id"]) if _is_result(block) else None


def _cited_blocks(message: Message, issuer: str) -> list[Json]:
    """A reply's blocks as they came: each stretch of text that has citations is a block, with them."""
    cited: dict[tuple[int, int], list[Json]] = {}
    for citation in message.citations:
        # One that points into a document would be refused once that document has left the prompt.
        if citation.provider == issuer and citation.span and "encrypted_index" in citation.opaque:
            cited.setdefault(citation.span, []).append(citation.opaque)
    cuts = sorted({cut for span in cited for cut in span})
    whole_text = message.text
    blocks: list[Json] = []
    start = 0
    for part in message.parts:
        if not isinstance(part, Text):
            blocks += filter(None, [_block(part, issuer)])
            continue
        end = start + len(part.text)
        for span in pairwise([start, *(cut for cut in cuts if start < cut < end), end]):
            if block := _block(Text(whole_text[span[0] : span[1]]), issuer):
                blocks.append({**block, "citations": cited[span]} if span in cited else block)
        start = end
    return _without_last_thinking(blocks)


def _blocks(parts: Sequence[Part], issuer: str) -> list[Json]:
    return _without_last_thinking([block for part in parts if (block := _block(part, issuer))])


def _without_last_thinking(blocks: list[Json]) -> list[Json]:
    while blocks and blocks[-1]["type"] in THINKING:  # a turn may not end in thinking
        blocks.pop()
    return blocks


def _block(part: Part, issuer: str) -> Json | None:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text} if part.text.strip() else None  # blank text is refused
    if isinstance(part, ToolCall):
        id = wire_id(part.id, _CALL_IDS)
        return {"type": "tool_use", "id": id, "name": wire_name(part.name), "input": part.arguments}
    if isinstance(part, ToolResult):
        result: Json = {"type": "tool_result", "tool_use_id": wire_id(part.call_id, _CALL_IDS)}
        text = part.content if part.content.strip() or not part.is_error else "The tool failed."
        if content := _blocks([Text(text), *part.media], issuer):
            result["content"] = content
        return {**result, "is_error": True} if part.is_error else result
    if isinstance(part, Reasoning):
        if part.provider != issuer or not part.opaque:
            return None
        return {**part.opaque, "thinking": part.text} if part.opaque["type"] == "thinking" else dict(part.opaque)
    if isinstance(part, ProviderStep):
        return part.opaque if part.provider == issuer else None
    return {"type": "image" if part.kind == "image" else "document", "source": _source(part)}


def _source(media: Media) -> Json:
    if media.data:
        return {"type": "base64", "media_type": media.media_type, "data": media.data}
    return {"type": "url", "url": media.url} if media.url else {"type": "file", "file_id": media.file_id}
