"""The messages of one save, as they are stored."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from msgspec import Raw, Struct, ValidationError, json, structs

from roundel._util import parsed
from roundel.content.messages import Media, Message, Part, Text, ToolResult, is_all_text
from roundel.errors import UsageError
from roundel.sessions.pieces import PIECE, in_pieces

FORMAT = 2
"""The version that each stored body carries."""
START = -1
"""The position before the first message."""
LARGE = 16_384
"""The length from which an attachment's data or a result's text is a blob."""
SEARCHED = 50_000
"""How much of a message's text a search reads. A text that is long enough to be a blob leaves that in its entry."""
_content_of = attrgetter("content")
_HASHED_AT_ONCE = 1 << 16
_AT_ONCE = 256  # entries, whose joined text then stays in the processor's cache


class Entry(Struct, omit_defaults=True, gc=False):
    """Messages that follow the one at position `after`, and take the positions from `first` on.

    One with no messages moves the head to `after`. `heard` has the ids of input that middleware stopped or replaced,
    and `held` those of output that it has yet to let through. In a stored entry, each attachment or result that is
    named in `blobs` stands for the blob of that name, and so does a text in which that name follows the opening.
    """

    version: int
    first: int
    after: int
    messages: list[Message] = []
    run: str | None = None
    # Tuples, since nearly all are empty, and a long thread would have three lists for each of its entries.
    heard: tuple[str, ...] = ()
    held: tuple[str, ...] = ()
    blobs: tuple[str, ...] = ()

    @property
    def last(self) -> int:
        """The position at which it leaves the head."""
        return self.first + len(self.messages) - 1 if self.messages else self.after


class _Parts(Struct):
    content: str | list[Raw]


_decode_entry = json.Decoder(Entry).decode
_decode_entries = json.Decoder(list[Entry]).decode
_decode_fields = json.Decoder(dict[str, Raw]).decode
_decode_part = json.Decoder(Part).decode


def decode_entries(bodies: list[bytes]) -> tuple[list[Entry], dict[int, bytes]]:
    """The entries, and by index the bodies of those with a part that only a later release knows, which is skipped."""
    try:
        return parsed(_decode_in_batches, bodies), {}
    except ValidationError:
        return _decode_one_by_one(bodies)


def _decode_one_by_one(bodies: list[bytes]) -> tuple[list[Entry], dict[int, bytes]]:
    entries = []
    richer = {}
    for index, body in enumerate(bodies):
        try:
            entries.append(_decode_entry(body))
        except ValidationError:
            entries.append(_decode_entry(_with_known_parts(body)))
            richer[index] = body
    return entries, richer


def _decode_in_batches(bodies: list[bytes]) -> list[Entry]:
    entries: list[Entry] = []
    for start in range(0, len(bodies), _AT_ONCE):
        entries += _decode_entries(b"[%b]" % b",".join(bodies[start : start + _AT_ONCE]))
    return entries


def _with_known_parts(body: bytes) -> bytes:
    fields: dict[str, object] = dict(_decode_fields(body))
    messages = []
    for raw in json.decode(_decode_fields(body)["messages"], type=list[Raw]):
        content = json.decode(raw, type=_Parts).content
        if isinstance(content, list):
            content = [part for part in content if _is_known(part)]
        messages.append({**_decode_fields(raw), "content": content or "[Something that cannot be shown here.]"})
    fields["messages"] = messages
    return json.encode(fields)


def _is_known(part: Raw) -> bool:
    try:
        _decode_part(part)
    except ValidationError:
        return False
    return True


def encode_entry(entry: Entry) -> bytes:
    """An entry's JSON, which is first read back.

    Structs check no types when they are built, and one entry that cannot be read would lose the whole thread.
    """
    try:
        body = json.encode(entry)
        _decode_entry(body)
    except (TypeError, ValidationError) as error:
        raise UsageError(f"A client or an agent returned a value that cannot be saved: {error}") from error
    return body


def split_blobs(entry: Entry) -> tuple[Entry, dict[str, bytes]]:
    """A copy in which large attachments, results and texts are only named, and the bodies of their rows by name."""
    blobs: dict[str, bytes] = {}
    if not _may_have_blobs(entry.messages):
        return entry, blobs
    names: dict[str, None] = {}

    def put_aside(message: Message, text: str, is_said: bool) -> str:
        if type(text) is not str or len(text) < (PIECE if is_said else LARGE):
            return text
        data = text.encode()
        name = blob_name(data, message)
        names[name] = None
        blobs.update(in_pieces(name, data))
        if is_said:
            return f"{text[:SEARCHED]} {name}"
        return name

    messages = [_swapped(message, put_aside) for message in entry.messages]
    if not blobs:
        return entry, blobs
    return structs.replace(entry, messages=messages, blobs=tuple(names)), blobs


def _may_have_blobs(messages: list[Message]) -> bool:
    if is_all_text(messages):
        return max(map(len, map(_content_of, messages)), default=0) >= PIECE
    return any(map(_may_be_large, messages))


def _may_be_large(message: Message) -> bool:
    for part in message.parts:
        if type(part) is Media:
            return True
        if type(part) is ToolResult and (part.media or len(str(part.content)) >= LARGE):
            return True
        if type(part) is Text and len(str(part.text)) >= PIECE:
            return True
    return False


def blob_name(data: bytes | str, message: Message | None = None) -> str:
    """The name under which a part of this message is stored, or with none a part of any user's message."""
    digest = hashlib.sha256()
    if isinstance(data, bytes):
        digest.update(data)
    else:  # memory for a whole copy would take longer to get than the hash
        for start in range(0, len(data), _HASHED_AT_ONCE):
            digest.update(data[start : start + _HASHED_AT_ONCE].encode())
    if message and message.role != "user":  # middleware may still replace it, and then its blob must go
        digest.update(message.id.encode())
    return f"blob:{digest.hexdigest()}"


def blobs_of_text(entries: Iterable[Entry]) -> set[str]:
    """The names of those stored entries' blobs that are not attachments."""
    names: set[str] = set()
    for entry in entries:
        if not entry.blobs:
            continue
        for message in entry.messages:
            names.update(result.content for result in message.tool_results)
            names.update(_name_after(part.text) for part in message.parts if type(part) is Text)
    return names


def join_blobs(entry: Entry, blobs: Mapping[str, bytes]) -> None:
    """Put back what `split_blobs` took out, as far as it is given."""
    texts = {name: blobs[name].decode() for name in entry.blobs if name in blobs}

    def put_back(message: Message, text: str, is_said: bool) -> str:
        name = _name_after(text) if is_said else text
        return texts.get(name, text)

    entry.messages = [_swapped(message, put_back) for message in entry.messages]
    entry.blobs = ()


def _name_after(opening: str) -> str:
    """What follows the opening of a stored text. For a long one, that is the name of its blob."""
    return opening[SEARCHED + 1 :]


def _swapped(message: Message, swap: Callable[[Message, str, bool], str]) -> Message:
    """The message with each text that may be large put through `swap`, which is told if the message itself says it."""

    def attachment(media: Media) -> Media:
        if not media.data:
            return media
        return structs.replace(media, data=swap(message, media.data, False))

    if isinstance(message.content, str):
        return structs.replace(message, content=swap(message, message.content, True))
    parts: list[Part] = []
    for part in message.content:
        if type(part) is Text:
            part = structs.replace(part, text=swap(message, part.text, True))
        elif type(part) is Media:
            part = attachment(part)
        elif type(part) is ToolResult:
            content = swap(message, part.content, False)
            part = structs.replace(part, content=content, media=tuple(map(attachment, part.media)))
        parts.append(part)
    return structs.replace(message, content=parts)
