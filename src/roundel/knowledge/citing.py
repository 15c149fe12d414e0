"""Shows a model numbered passages, and turns its use of them into citations."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import DecodeError, Struct, convert, json, structs, to_builtins

from roundel.chat.ambient import current_context
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import redacted
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit, MessageDone, Update, discard
from roundel.content.messages import Citation, Message, labelled_data
from roundel.knowledge.documents import Hit
from roundel.middleware.base import ModelMiddleware
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

INSTRUCTIONS = "When you use a passage from a search, put its number after the statement, as in [1]."
_NUMBERED = Slot("passages", int, Lasts.THREAD)
_MARKER = re.compile(r"[\[\u3010](\d{1,9}(?:, ?\d{1,9})*)[\]\u3011](?!\()")
_SENTENCE = re.compile(r"[^\s.!?\u3002](?:[^.!?\n\u3002]|[.!?](?=\S))*[.!?\u3002]?")
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")
_BORROWED_WORDS = 5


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


@dataclass
class Numbering:
    """The last number that was given inside a call that holds this. A request need have no session to count in."""

    last: int = 0


def current_numbering() -> Numbering:
    """That of the enclosing calls, or else a new one."""
    return next((each for each in current_context().held if type(each) is Numbering), None) or Numbering()


def numbered(hits: Sequence[Hit], session: Session | None) -> list[Source]:
    """No number is used twice, so one from an earlier turn, search or subagent cannot point at another passage."""
    numbering = current_numbering()
    in_thread = session.root.read(_NUMBERED) if session else None
    before = max(numbering.last, in_thread or 0)
    numbering.last = before + len(hits)
    if session and hits:
        session.root.write(_NUMBERED, numbering.last)
    sources = [
        Source(
            number=number,
            document=hit.document_id,
            title=hit.title,
            heading=hit.heading,
            page=hit.page,
            url=hit.url,
            text=hit.text,
        )
        for number, hit in enumerate(hits, before + 1)
    ]
    return convert(redacted(to_builtins(sources)), list[Source])


def shown(name: str, sources: Sequence[Source]) -> Message:
    return labelled_data(f"Passages from a search of {name}", sources)


def found_by(tool: str, request: Request) -> list[Source]:
    """What this tool has found in the current turn. It is read from the stored results, so it outlasts a pause."""
    turn: list[Message] = []
    for message in reversed(request.parent.history.branch if request.parent else request.messages):
        if message.begins_turn:
            break
        turn.append(message)
    calls = {call.id for message in turn for call in message.tool_calls if call.name == tool}
    sources: list[Source] = []
    for message in reversed(turn):
        for result in message.tool_results:
            if result.call_id in calls:
                sources += _sources_in(result.content)
    return sources


def _sources_in(result: str) -> list[Source]:
    try:
        return json.decode(result.partition("\n")[2], type=list[Source])
    except DecodeError:  # it is an error, or a hook rewrote it
        return []


class Citing(ModelMiddleware):
    """Gives each reply the citations of the sources that it used."""

    reaches_tools = False
    cache_key = ()

    def __init__(self, find_sources: Callable[[Request], Sequence[Source]]) -> None:
        self._find_sources = find_sources

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        sources = self._find_sources(request)
        if not sources:
            return await call_next(request, emit)
        has_markers = request.options.response_format is None  # in JSON, [1] is a list

        def cited(message: Message) -> Message:
            citations = _citations(message.text, sources, has_markers) if message.role == "assistant" else ()
            new = [each for each in citations if each not in message.citations]
            return structs.replace(message, citations=(*message.citations, *new)) if new else message

        def listen(update: Update) -> None:
            emit(structs.replace(update, message=cited(update.message)) if type(update) is MessageDone else update)

        response = await call_next(request, emit if emit is discard else listen)
        return response.replace(messages=[cited(message) for message in response.messages])


def _citations(text: str, sources: Sequence[Source], has_markers: bool) -> list[Citation]:
    """A number that no source has is not a citation."""
    by_number = {source.number: source for source in sources}
    citations = []
    span, after = (0, 0), 0
    for marker in _MARKER.finditer(text) if has_markers else ():
        # A marker supports the sentence before it, which it shares with any marker that it directly follows.
        sentences = [each for each in _SENTENCE.finditer(text, after, marker.start()) if _WORD.search(each[0])]
        if sentences:
            span = (sentences[-1].start(), sentences[-1].start() + len(sentences[-1][0].rstrip()))
        after = marker.end()
        numbers = map(int, marker[1].split(","))
        citations += [by_number[number].cited(span) for number in numbers if number in by_number]
    return list(dict.fromkeys(citations)) or list(_borrowed(text, sources))


def _borrowed(text: str, sources: Sequence[Source]) -> Iterator[Citation]:
    """For a model that writes no numbers: a sentence cites the source from which it takes most runs of words."""
    runs = [(source, _runs(source.text)) for source in sources] if text else []
    cited: set[int] = set()
    for sentence in _SENTENCE.finditer(text):
        own = _runs(sentence[0])
        source, its = max(runs, key=lambda each: len(own & each[1]))
        if own & its and source.number not in cited:
            cited.add(source.number)
            yield source.cited(sentence.span())


def _runs(text: str) -> set[tuple[str, ...]]:
    words = _WORD.findall(text.casefold())
    return {tuple(words[start : start + _BORROWED_WORDS]) for start in range(len(words) - _BORROWED_WORDS + 1)}
