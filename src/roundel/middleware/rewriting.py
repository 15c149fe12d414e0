"""Reaches every piece of text in messages, attachments and data. What needs no change stays the same object."""

import base64
import codecs
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct, json, structs, to_builtins

from roundel.content.messages import (
    Citation,
    Media,
    Message,
    Part,
    ProviderStep,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)

S = TypeVar("S", bound=Struct)
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_PDF_START = "JVBERi"  # "%PDF-" in base64
_SMALLEST_NUMBER = 10**6


class Rewriter:
    """Applies `change(text, label)` everywhere. The label of an object's value is its key."""

    def __init__(self, change: Callable[[str, str], str]) -> None:
        self._change = change

    def text(self, text: str, label: str = "") -> str:
        return self._change(text, label) if text else text

    def data(self, value: Any, label: str = "") -> Any:
        """Rewrite plain data. A number that is changed becomes a string, and a struct that is changed a dict."""
        if isinstance(value, str):
            return self.text(value, label)
        if value is None:
            return None
        plain: Any
        new: Any
        if isinstance(value, dict):
            plain = value
            new = {self.data(key): self.data(item, f"{key}: ") for key, item in value.items()}
        elif isinstance(value, list | tuple):
            plain = list(value)
            new = [self.data(item, label) for item in value]
        elif isinstance(value, Struct):
            plain = to_builtins(value)
            new = self.data(plain)
        elif type(value) is int and value >= _SMALLEST_NUMBER:
            plain = str(value)
            new = self.text(plain, label)
        else:
            return value
        return value if new == plain else new

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not messages:
            return messages
        new = [self.message(message) for message in messages]
        if all(map(operator.is_, new, messages)):
            return messages
        return new

    def message(self, message: Message) -> Message:
        if isinstance(message.content, str):
            content: str | Sequence[Part] = message.content and self._change(message.content, "")
            if content is message.content and not message.citations and not message.metadata:
                return message
        else:
            content = self._parts(message)
        citations = tuple(self._citation(each, message.text) for each in message.citations)
        return changed(message, content=content, citations=citations, metadata=self.data(message.metadata))

    def _parts(self, message: Message) -> Sequence[Part]:
        # An answer's texts are one stream, which providers cut at citations. A user's are separate things.
        is_answer = message.role == "assistant"
        parts = [part if is_answer and type(part) is Text else self.part(part) for part in message.parts]
        joined = "".join(part.text for part in parts if type(part) is Text)
        new = self.text(joined)
        if new != joined:
            first = next(place for place, part in enumerate(parts) if type(part) is Text)
            parts = [part for part in parts if type(part) is not Text]
            parts.insert(first, Text(new))
        if parts == list(message.parts):
            return message.parts
        return parts

    def part(self, part: Part) -> Part:
        if isinstance(part, Text):
            return changed(part, text=self.text(part.text))
        if isinstance(part, Reasoning):
            text = self.text(part.text)
            if text == part.text:
                return part
            return Reasoning(text)  # without its signature, which would no longer fit and may hold a copy of the text
        if isinstance(part, ToolCall):
            return changed(part, arguments=self.data(part.arguments), unparsed=self.data(part.unparsed))
        if isinstance(part, ToolResult):
            return changed(part, content=self.text(part.content), media=tuple(map(self.media, part.media)))
        if isinstance(part, ProviderStep):
            return changed(part, opaque=self.data(part.opaque))
        return self.media(part)

    def media(self, media: Media) -> Media:
        url = media.url
        data = media.data
        if data:
            data = self._file(data, media)
        inline = _DATA_URL.match(url or "")
        if url and inline:
            url = inline[0] + self._file(url[inline.end() :], media)
        return changed(media, data=data, url=url, name=self.data(media.name))

    def _file(self, data: str, media: Media) -> str:
        """Rewrite a file in base64, if it is text. Its bytes decide that: browsers label a CSV as a spreadsheet."""
        if not _may_be_text(media) or data.startswith(_PDF_START):
            return data
        try:
            content = base64.b64decode(data)
        except ValueError:
            return data
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
            errors = "replace"
        elif _is_labelled_text(media) or b"\0" not in content[:1024]:
            encoding = "utf-8"
            errors = "surrogateescape"  # which keeps the bytes of any other encoding
        else:
            return data
        text = content.decode(encoding, errors)
        new = self.text(text)
        if new == text:
            return data
        return base64.b64encode(new.encode(encoding, errors)).decode()

    def _citation(self, citation: Citation, text: str) -> Citation:
        span = citation.span
        if span and self.text(text) != text:
            start, end = span
            span = (len(self.text(text[:start])), len(self.text(text[:end])))
        fields = {name: self.data(getattr(citation, name)) for name in ("title", "url", "quote", "opaque")}
        return changed(citation, span=span, **fields)


def changed(struct: S, **fields: Any) -> S:
    """The struct with these fields. It is the same object if it has them already."""
    for name, value in fields.items():
        if getattr(struct, name) != value:
            return structs.replace(struct, **fields)
    return struct


def texts_in(message: Message) -> list[str]:
    """What a person or a model could read in a message: its text, and that of each other part."""
    texts = [message.text]
    for part in message.parts:
        if isinstance(part, Reasoning):
            texts.append(part.text)
        elif isinstance(part, ToolCall):
            texts += text_of_data([part.arguments, part.unparsed])
        elif isinstance(part, ToolResult | Media):
            texts += _texts_found_by(Rewriter.part, part)
    texts += text_of_data([[each.title, each.url, each.quote] for each in message.citations])
    return [text for text in texts if text]


def text_of_data(data: Any) -> list[str]:
    """The strings in plain data as one text, a line for each. Empty if there are none."""
    lines = _texts_found_by(Rewriter.data, data)
    if not lines:
        return []
    return ["\n".join(lines)]


def size_of(messages: Sequence[Message]) -> int:
    """About how many characters there are to read."""
    size = 0
    for message in messages:
        if isinstance(message.content, str):
            size += len(message.content)
        else:
            readable = [part for part in message.content if type(part) is not Media or _may_be_text(part)]
            size += len(json.encode(readable))
    return size


def _may_be_text(media: Media) -> bool:
    return media.kind == "document" or _is_labelled_text(media)


def _is_labelled_text(media: Media) -> bool:
    return (media.media_type or "").lower().startswith("text/")


def _texts_found_by(visit: Callable[[Rewriter, Any], object], thing: Any) -> list[str]:
    found: list[str] = []

    def note(text: str, label: str) -> str:
        found.append(text)
        return text

    visit(Rewriter(note), thing)
    return found
