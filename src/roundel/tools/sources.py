"""Numbered passages, and how a reply's use of them becomes citations."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import DecodeError, Struct, json, structs

from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit, MessageDone, Update, discard
from roundel.content.messages import Citation, Message

_MARKER = re.compile(r"[\[\u3010](\d{1,9}(?:, ?\d{1,9})*)[\]\u3011](?!\()")
_SENTENCE = re.compile(r"[^\s.!?\u3002](?:[^.!?\n\u3002]|[.!?](?=\S))*[.!?\u3002]?")
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")
_PHRASE_WORDS = 5


class Source(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A passage, as a model is shown it."""

    number: int
    document: str
    title: str | None = None
    heading: str | None = None
    page: int | None = None
    url: str | None = None
    text: str

    def cited(self, span: tuple[int, int]) -> Citation:
        title = self.title or self.document
        return Citation(title, self.url, self.document, self.text, span, heading=self.heading, page=self.page)


def sources_in(result: str) -> list[Source]:
    """The sources in a search tool's result."""
    try:
        return json.decode(result.partition("\n")[2], type=list[Source])
    except DecodeError:  # it is an error, or a hook rewrote it
        return []


async def cite(sources: Sequence[Source], request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
    """Make a model call whose reply cites the sources that it uses."""
    has_markers = request.options.response_format is None  # in JSON, [1] is a list

    def cited(message: Message) -> Message:
        if message.role != "assistant":
            return message
        citations = _citations(message.text, sources, has_markers)
        new = [citation for citation in citations if citation not in message.citations]
        if not new:
            return message
        return structs.replace(message, citations=(*message.citations, *new))

    def listen(update: Update) -> None:
        if type(update) is MessageDone:
            update = structs.replace(update, message=cited(update.message))
        emit(update)

    response = await call_next(request, emit if emit is discard else listen)
    return response.replace(messages=[cited(message) for message in response.messages])


def _citations(text: str, sources: Sequence[Source], has_markers: bool) -> list[Citation]:
    """The sources that a text cites with markers such as [1], or else those whose wording it uses."""
    citations = _cited_by_number(text, sources) if has_markers else []
    return citations or list(_cited_by_wording(text, sources))


def _cited_by_number(text: str, sources: Sequence[Source]) -> list[Citation]:
    """A number that no source has is not a citation."""
    by_number = {source.number: source for source in sources}
    citations = []
    span = (0, 0)
    after = 0
    for marker in _MARKER.finditer(text):
        # A marker supports the sentence before it, which it shares with any marker that it directly follows.
        sentences = [each for each in _SENTENCE.finditer(text, after, marker.start()) if _WORD.search(each[0])]
        if sentences:
            last = sentences[-1]
            span = (last.start(), last.start() + len(last[0].rstrip()))
        after = marker.end()
        numbers = map(int, marker[1].split(","))
        citations += [by_number[number].cited(span) for number in numbers if number in by_number]
    return list(dict.fromkeys(citations))


def _cited_by_wording(text: str, sources: Sequence[Source]) -> Iterator[Citation]:
    """For a model that writes no numbers: a sentence cites the source with which it shares most phrases."""
    if not text:
        return
    phrases = [_phrases(source.text) for source in sources]
    cited: set[int] = set()
    for sentence in _SENTENCE.finditer(text):
        own = _phrases(sentence[0])
        shared = [len(own & theirs) for theirs in phrases]
        most = max(shared)
        source = sources[shared.index(most)]
        if most and source.number not in cited:
            cited.add(source.number)
            yield source.cited(sentence.span())


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = _WORD.findall(text.casefold())
    return {tuple(words[start : start + _PHRASE_WORDS]) for start in range(len(words) - _PHRASE_WORDS + 1)}
