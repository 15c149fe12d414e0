"""Estimates tokens without a tokenizer. It errs on the high side for prose."""

from collections.abc import Sequence
from math import ceil

from msgspec import json

from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import output_format
from roundel.content.messages import Media, Message, Part, ProviderStep, Reasoning, Text, ToolCall

BYTES_PER_TOKEN = 3
_PER_MESSAGE = 4
_PER_MEDIA = 1500


def text_tokens(text: str) -> int:
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return ceil(size / BYTES_PER_TOKEN)


def message_tokens(message: Message) -> int:
    content = message.content
    if type(content) is str and content.isascii():  # most of a long thread
        return _PER_MESSAGE + (len(content) + BYTES_PER_TOKEN - 1) // BYTES_PER_TOKEN  # rounds up, with no call
    return _PER_MESSAGE + _parts_tokens(message.parts)


def _parts_tokens(parts: Sequence[Part]) -> int:
    total = 0
    for part in parts:
        if isinstance(part, Text | Reasoning):
            total += text_tokens(part.text)
        elif isinstance(part, ToolCall):
            total += _PER_MESSAGE + text_tokens(part.name + part.arguments_json)
        elif isinstance(part, Media):  # providers scale an image down, but read all of a document
            total += _PER_MEDIA if part.kind == "image" else max(_PER_MEDIA, len(part.data or "") // 100)
        elif isinstance(part, ProviderStep):
            total += len(json.encode(part.opaque)) // BYTES_PER_TOKEN
        else:
            total += text_tokens(part.content) + _parts_tokens(part.media)
    return total


def settings_tokens(options: ChatOptions, tools: Sequence[ToolSpec]) -> int:
    """What the instructions, the tools and the output schema take up."""
    size = sum(len(json.encode(tool)) for tool in tools)
    output = output_format(options.response_format)
    if output:
        size += len(json.encode(output))
    return text_tokens(options.instructions or "") + size // BYTES_PER_TOKEN


def clipped(text: str, tokens: int) -> str:
    """The text, with its middle left out if it is longer than `tokens`."""
    if text_tokens(text) <= tokens:
        return text
    gap = "\n[... left out to fit the context ...]\n"
    data = text.encode(errors="replace")
    half = max(1, (tokens * BYTES_PER_TOKEN - len(gap)) // 2)
    return data[:half].decode(errors="ignore") + gap + data[-half:].decode(errors="ignore")
