"""Stands small references in for a thread's attachments and large results, and finds what they stand for.

A reference is a path under its endpoint. It grants nothing: it is looked up among its bearer's own threads.
"""

import base64
import re
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, json, structs

from roundel.agents.late_calls import FINISHED
from roundel.chat.updates import MessageDone, SubagentUpdate, Update
from roundel.content.messages import Event, Media, Message, Part, Text, ToolResult
from roundel.errors import RequestError
from roundel.protocols.attachments import SHORTENED
from roundel.runtime.access import Access
from roundel.runtime.updates import InputStored, Transcript
from roundel.sessions.entries import LARGE, blob_name

_BLOB = re.compile(r"blob:[0-9a-f]{64}")
_IN_URL = re.compile(r"/files/rf_([\w-]+)$", re.ASCII)
_SHOWN = 16_000
_event_of = attrgetter("event")
_MAY_BE_LARGE = frozenset({InputStored, MessageDone, SubagentUpdate, Transcript})


class Reference(NamedTuple):
    """A blob of one thread. With a `media_type` it is an attachment's base64, and with none a result's text."""

    thread: Annotated[str, Meta(pattern=r"^[^\x00]+$")]
    blob: Annotated[str, Meta(pattern=rf"^{_BLOB.pattern}$")]
    media_type: str | None

    @property
    def id(self) -> str:
        return base64.urlsafe_b64encode(json.encode(self)).decode().rstrip("=")

    @classmethod
    def parse(cls, id: str) -> Self | None:
        try:
            return json.decode(base64.urlsafe_b64decode(id + "=="), type=cls)
        except ValueError:
            return None

    @classmethod
    def of(cls, part: object) -> Self | None:
        """The attachment that a client's part refers to, if it refers to one."""
        if type(part) is not Media or not part.url:
            return None
        found = _IN_URL.search(part.url[-4096:])
        reference = cls.parse(found[1]) if found else None
        return reference if reference and reference.media_type else None

    async def read(self, access: Access) -> bytes | None:
        """What it stands for, from the thread or from the uploads that wait for it."""
        shelf = await access.shelf(self.thread)
        blobs = await shelf.read_blobs([self.blob])
        return blobs.get(self.blob) or await shelf.read_upload(self.blob)


class References:
    """Makes messages fit for a client of the endpoint at `path`. With no `thread`, results are only shortened."""

    def __init__(self, result_length: int, path: str = "", thread: str | None = None) -> None:
        self._longest = max(result_length, LARGE)  # anything shorter has no blob
        self._path = path
        self._thread = thread

    def url(self, blob: str, media_type: str | None) -> str:
        assert self._thread
        return f"{self._path}/files/rf_{Reference(self._thread, blob, media_type).id}"

    def in_stored(self, messages: Iterable[Message]) -> list[Message]:
        """For messages from a shelf that reads no attachments. One that still has its data is in no blob yet."""
        return [self._message(message, inline=None) for message in messages]

    def in_transcript(self, messages: Iterable[Message]) -> list[Message]:
        """For messages that are stored, or about to be."""
        return [self._message(message, inline=LARGE - 1) for message in messages]

    def in_updates(self, updates: Sequence[Update]) -> Sequence[Update]:
        """For live updates. A result keeps attachments up to a result's length, since any client can show those."""
        if _MAY_BE_LARGE.isdisjoint(map(type, updates)):
            return updates
        return [self._update(update) for update in updates]

    def _update(self, update: Update) -> Update:
        if type(update) is MessageDone and update.message.role == "tool":
            return MessageDone(self._message(update.message, inline=self._longest))
        if type(update) is MessageDone and update.message.event:
            return MessageDone(self._outcome(update.message))
        if type(update) is InputStored and any(map(_event_of, update.messages)):
            return InputStored([self._outcome(message) for message in update.messages])
        if type(update) is SubagentUpdate:  # the thread does not keep a subagent's results
            return structs.replace(update, update=References(self._longest)._update(update.update))
        if type(update) is Transcript:
            return Transcript(self.in_transcript(update.messages))
        return update

    def _message(self, message: Message, inline: int | None) -> Message:
        """`inline` is the length of the longest data that stays as it is."""
        if message.event:
            message = self._outcome(message)
        if type(message.content) is str or all(map(self._is_short_result, message.content)):
            return message
        parts: list[Part] = []
        metadata = message.metadata
        for part in message.parts:
            if type(part) is Media:
                part = self._attachment(part, message, inline) or Text("[A large attachment was left out.]")
            elif type(part) is ToolResult:
                media = [self._attachment(each, message, inline) for each in part.media]
                part = structs.replace(part, media=tuple(filter(None, media)))
                if len(part.content) > self._longest:
                    part, about = self._shortened(part, message)
                    metadata = {**(metadata or {}), SHORTENED: about}
                if None in media:
                    part = structs.replace(part, content=f"{part.content}\n[A large attachment was left out.]")
            parts.append(part)
        return structs.replace(message, content=parts, metadata=metadata)

    def _is_short_result(self, part: object) -> bool:
        return type(part) is ToolResult and not part.media and len(part.content) <= self._longest

    def _outcome(self, message: Message) -> Message:
        """Shorten a late result. It is part of an event's text, which has no blob, so nothing refers to the rest."""
        if message.event != FINISHED or len(message.text) <= self._longest:
            return message
        event = Event.of(message)
        if event is None or not isinstance(event.data, dict):
            return message
        data = dict(event.data)
        for name in ("result", "error"):
            text = data.get(name)
            if isinstance(text, str) and len(text) > self._longest:
                data[name] = f"{text[:_SHOWN]}\n[{self._note(text)}]"
        media = [part for part in message.parts if type(part) is Media]
        return structs.replace(message, content=[Text(Event(FINISHED, data).message().text), *media])

    def _note(self, text: str) -> str:
        return f"Shortened: the result has {len(text):,} characters, and result_length is {self._longest:,}."

    def _attachment(self, media: Media, message: Message, inline: int | None) -> Media | None:
        """None for one that is too large, and has no reference."""
        data = media.data or ""
        is_name = _BLOB.fullmatch(data)
        if not is_name and (inline is None or len(data) <= inline):
            return media
        if self._thread is None:
            return None
        blob = data if is_name else blob_name(data, message)
        return structs.replace(media, data=None, url=self.url(blob, media.media_type or "application/octet-stream"))

    def _shortened(self, result: ToolResult, message: Message) -> tuple[ToolResult, dict[str, object]]:
        text = result.content
        about: dict[str, object] = {"length": len(text)}
        note = self._note(text)
        if self._thread is not None:
            about["url"] = self.url(blob_name(text, message), None)
            note += f" All of it is at {about['url']}"
        return structs.replace(result, content=f"{text[:_SHOWN]}\n[{note}]"), about


async def resolve(access: Access, parts: Iterable[Text | Media | None]) -> list[Text | Media | None]:
    """A client's parts, with the data of each reference. One that stands for nothing stays as it is."""
    resolved: list[Text | Media | None] = []
    for part in parts:
        if type(part) is Media and (reference := Reference.of(part)):
            data = await reference.read(access)
            if data:
                _count_referred(access, len(data))
                part = Media(part.kind, reference.media_type, data.decode(), name=part.name)
        resolved.append(part)
    return resolved


def _count_referred(access: Access, size: int) -> None:
    """A small request could otherwise stand for any amount of data. What its thread holds is no part of this."""
    hold = access.hold
    assert hold
    hold.referred += size
    limit = access.runtime.limits.bytes_per_caller
    if hold.referred > limit:
        message = f"The files that the request refers to have over {limit:,} bytes (bytes_per_caller)."
        raise RequestError(413, "body_too_large", message)


def is_same_content(given: Sequence[Text | Media | None], stored: Sequence[Part]) -> bool:
    """Whether a client's parts are those of a user's stored message, or refer to them."""
    return len(given) == len(stored) and all(map(_is_same_part, given, stored))


def _is_same_part(given: object, stored: Part) -> bool:
    reference = Reference.of(given)
    if reference and type(stored) is Media and stored.data:
        return reference.blob == blob_name(stored.data)
    return given == stored
