"""Keeps a thread alive when its model refuses the request: because it is too long, or for one of its attachments."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct, structs

from roundel.agents.fitting import Blocks, limit_of, remember_cut, with_short_results
from roundel.chat.client import ChatClient
from roundel.chat.tokens import message_tokens
from roundel.chat.updates import Emit, Notice
from roundel.content.messages import Media, Message, Part, Text, ToolResult, named
from roundel.errors import AttachmentRefusedError, ContextOverflowError, ProviderError
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

_LEAST_ROOM = 50
_SINGLE_TRIES = 8
_BAD_REQUEST = (400, 413, 415, 422)
_HISTORY_TRIMMED = "The conversation is too long for the model, so its oldest part was left out."
_RESULT_TRIMMED = "A tool's result is too long for the model, so its middle was left out."


class _Learnt(Struct, omit_defaults=True):
    """What one model takes of this thread: at most `room` tokens by our estimate, and none of these attachments."""

    room: int | None = None
    left_out: list[str] = []


_LEARNT = Slot("fits", _Learnt, Lasts.THREAD)
_learnt_of = lru_cache(maxsize=64)(_LEARNT.__getitem__)


class Repairs:
    """The repairs to one request. `apply` them, and after a refusal `try_more`. Only what worked is remembered."""

    def __init__(self, session: Session, model: str) -> None:
        self._session = session
        self._model = model
        self._learnt = session.read(_learnt_of(model)) or _Learnt()
        self._room = self._learnt.room
        self._suspected: dict[str, Media] = {}
        self._suspects: Iterator[dict[str, Media]] | None = None
        self._given: Sequence[Message] = ()
        self._sent: Sequence[Message] = ()

    def apply(self, messages: list[Message]) -> list[Message]:
        """What to send in place of these messages."""
        self._given = messages
        if self._learnt.left_out or self._suspected:
            left_out = {*self._learnt.left_out, *self._suspected}
            messages = [_without(message, left_out) for message in messages]
        if self._room and sum(map(message_tokens, messages)) > self._room:
            # One huge result must not cost the thread all the turns before it.
            blocks = Blocks(with_short_results(messages, self._room // 2), self._session, message_tokens)
            messages = blocks.messages(blocks.cut_for(self._room), self._room)
        self._sent = messages
        return messages

    def try_more(self, error: ProviderError) -> bool:
        """Whether there is another request worth sending after this refusal."""
        if isinstance(error, ContextOverflowError):
            return self._halve_room()
        is_certain = isinstance(error, AttachmentRefusedError)
        if not is_certain and error.upstream_status not in _BAD_REQUEST:
            return False
        if self._suspects is None:
            self._suspects = self._guesses(is_certain=is_certain)
        self._suspected = next(self._suspects, {})
        return bool(self._suspected)

    def remember(self, client: ChatClient, emit: Emit) -> None:
        """Keep the repairs that made the model take the last request, and tell the user what was left out."""
        if self._sent is self._given:
            return
        for media in self._suspected.values():
            emit(Notice("part_skipped", f"{named(media)} was left out, because the model refused it."))
        was_cut = len(self._sent) < len(self._given)
        if was_cut:
            remember_cut(self._session, self._sent, limit_of(client), self._model)
            emit(Notice("history_trimmed", _HISTORY_TRIMMED))
        elif self._room != self._learnt.room:
            emit(Notice("result_trimmed", _RESULT_TRIMMED))
        self._session.write(_learnt_of(self._model), _Learnt(self._room, [*self._learnt.left_out, *self._suspected]))

    def _halve_room(self) -> bool:
        refused = self._sent
        given = list(self._given)
        self._room = sum(map(message_tokens, refused))
        while self._room >= 2 * _LEAST_ROOM:
            self._room //= 2
            if self.apply(given) != refused:
                return True
        return False

    def _guesses(self, *, is_certain: bool) -> Iterator[dict[str, Media]]:
        """Attachments to try without: each that no answer has followed, then all of those, then all there are."""
        every: dict[str, Media] = {}
        new: dict[str, Media] = {}
        for message in self._given:
            found = {key: media for key, media in _attachments(message) if key not in self._learnt.left_out}
            every |= found
            if message.role == "assistant":
                new = {}
            new |= found
        if 1 < len(new) <= _SINGLE_TRIES:
            yield from ({key: media} for key, media in new.items())
        if new:
            yield new
        if is_certain and len(every) > len(new):
            yield every


def _attachments(message: Message) -> Iterator[tuple[str, Media]]:
    """A message's attachments, each with the key by which it is remembered."""
    if isinstance(message.content, str):
        return
    found: list[Media] = []
    for part in message.content:
        if type(part) is Media:
            found.append(part)
        elif type(part) is ToolResult:
            found += part.media
    for index, media in enumerate(found):
        # With its size, since an edit can put another attachment in its place.
        yield f"{message.id}/{index}/{len(media.data or media.url or media.file_id or '')}", media


def _without(message: Message, keys: set[str]) -> Message:
    refused = [media for key, media in _attachments(message) if key in keys]
    if not refused:
        return message
    parts: list[Part] = []
    for part in message.parts:
        if type(part) is Media and part in refused:
            part = Text(_note(part))
        elif type(part) is ToolResult:
            notes = [_note(media) for media in part.media if media in refused]
            kept = tuple(media for media in part.media if media not in refused)
            part = structs.replace(part, content="\n".join([part.content, *notes]), media=kept)
        parts.append(part)
    return structs.replace(message, content=parts)


def _note(media: Media) -> str:
    return f"[{named(media)} was left out.]"
