"""Sorts attachments into those that an API takes, those that can travel as text, and those left out."""

import base64
import codecs
import re
from collections.abc import Container, Sequence

from msgspec import structs

from roundel.chat.updates import Emit, Notice
from roundel.content.messages import Media, Message, Part, Text, ToolResult, is_all_text, labelled_data, named

AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/wave": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
SHORTENED = "roundel.shortened"
"""The key in a shown message's metadata under which a shortened result has its whole `length`, and its `url`."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_TYPE = re.compile(
    r"text/.+|application/(.+\+|x-)?(json|jsonl|ndjson|xml|yaml|toml|sql|sh|shellscript|javascript|tex)"
)
_ANY_TYPE = "application/octet-stream"
"""What clients call a file that they do not know, such as a Dockerfile."""
_DATA_URL = re.compile(r"data:([^,]*);base64,")
_MAX_NOTICES = 20


def form_of(media: Media) -> str | None:
    """One of image, pdf, audio and video, with "_url" or "_file" unless it is inline. None if no API reads it."""
    source = "" if media.data else "_url" if media.url else "_file" if media.file_id else None
    kind = "pdf" if media.kind == "document" else media.kind
    if source is None or not (media.media_type or source):
        return None
    known: Container[str] | None = {"image": _IMAGE_TYPES, "pdf": ("application/pdf",), "audio": AUDIO_FORMATS}.get(
        kind
    )
    return None if known and media.media_type and media.media_type not in known else kind + source


def url_of(media: Media) -> str:
    """Its data as a URL, or its address."""
    return f"data:{media.media_type};base64,{media.data}" if media.data else media.url or ""


def has_media(message: Message) -> bool:
    """Whether the message, or a result in it, has an attachment."""
    if type(message.content) is str:
        return False
    return any(type(part) is Media or (type(part) is ToolResult and part.media) for part in message.parts)


def fit_attachments(messages: Sequence[Message], forms: Container[str], provider: str, emit: Emit) -> Sequence[Message]:
    """The messages with text in place of each attachment that is not in one of the `forms`.

    Only what came after the model's last answer earns a `Notice`, so that each is reported once.
    """
    if is_all_text(messages) or not any(map(has_media, messages)):
        return messages
    return _fit_all(messages, forms, provider, emit)


def _fit_all(messages: Sequence[Message], forms: Container[str], provider: str, emit: Emit) -> list[Message]:
    fitted = list(messages)
    places = [i for i, message in enumerate(fitted) if type(message.content) is not str and has_media(message)]
    answered = max((i for i, message in enumerate(fitted) if message.role == "assistant"), default=-1)
    fresh: list[Media] = []
    for place in places:
        message = fitted[place]
        fit = _Fit(forms if message.role in ("user", "tool") else (), provider, fresh if place > answered else [])
        fitted[place] = structs.replace(message, content=[fit.part(part) for part in message.parts])
    for media in fresh[:_MAX_NOTICES]:
        emit(Notice("part_skipped", f"{named(media)} was left out: {_why_skipped(media)}."))
    return fitted


class _Fit:
    def __init__(self, forms: Container[str], provider: str, skipped: list[Media]) -> None:
        self._forms, self._provider, self._skipped = forms, provider, skipped

    def part(self, part: Part) -> Part:
        if type(part) is not ToolResult:
            return self._media(part) if type(part) is Media else part
        fitted = [self._media(media) for media in part.media]
        content = "\n".join(filter(None, [part.content, *(each.text for each in fitted if type(each) is Text)]))
        return structs.replace(part, content=content, media=tuple(each for each in fitted if type(each) is Media))

    def _media(self, media: Media) -> Media | Text:
        media = _normalised(media)
        if (text := _as_text(media)) is not None:
            return Text(labelled_data("An attached file", {"name": media.name, "text": text}).text)
        form = form_of(media)
        is_anothers = not media.data and media.provider not in (None, self._provider)  # its file, or a URL that it gave
        if form and form in self._forms and not is_anothers:
            return media
        self._skipped.append(media)
        return Text(f"[{named(media)} was left out: {_why_skipped(media)}.]")


def _normalised(media: Media) -> Media:
    if media.url and (inline := _DATA_URL.match(media.url)):
        media = structs.replace(media, media_type=inline[1], data=media.url[inline.end() :], url=None)
    plain = (media.media_type or "").partition(";")[0].strip().lower()
    return structs.replace(media, media_type="image/jpeg" if plain == "image/jpg" else plain or None)


def _as_text(media: Media) -> str | None:
    """None if it is not text, or is in an encoding that could only be guessed."""
    may_be_text = media.kind == "document" and media.media_type == _ANY_TYPE
    if not media.data or not (_is_labelled_text(media) or may_be_text):
        return None
    try:
        content = base64.b64decode(media.data)
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except ValueError:
        return None
    return None if "\0" in text or (may_be_text and text.startswith("%PDF-")) else text


def _is_labelled_text(media: Media) -> bool:
    return bool(_TEXT_TYPE.fullmatch(media.media_type or ""))


def _why_skipped(media: Media) -> str:
    if media.data and _is_labelled_text(media):
        return "it is not text in UTF-8"
    return f"the model cannot read this {media.kind}"
