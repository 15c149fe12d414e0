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
_READABLE_TYPES: dict[str, Container[str]] = {
    "image": _IMAGE_TYPES,
    "pdf": ("application/pdf",),
    "audio": AUDIO_FORMATS,
}
_TEXT_TYPE = re.compile(
    r"text/.+|application/(.+\+|x-)?(json|jsonl|ndjson|xml|yaml|toml|sql|sh|shellscript|javascript|tex)"
)
_ANY_TYPE = "application/octet-stream"
"""What clients call a file that they do not know, such as a Dockerfile."""
_DATA_URL = re.compile(r"data:([^,]*);base64,")
_MAX_NOTICES = 20


def form_of(media: Media) -> str | None:
    """One of image, pdf, audio and video, with "_url" or "_file" unless it is inline. None if no API reads it."""
    kind = "pdf" if media.kind == "document" else media.kind
    if media.media_type and kind in _READABLE_TYPES and media.media_type not in _READABLE_TYPES[kind]:
        return None
    if media.data:
        return kind if media.media_type else None
    if media.url:
        return f"{kind}_url"
    if media.file_id:
        return f"{kind}_file"
    return None


def url_of(media: Media) -> str:
    """Its data as a URL, or its address."""
    if media.data:
        return f"data:{media.media_type};base64,{media.data}"
    return media.url or ""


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
    last_answer = max((place for place, message in enumerate(messages) if message.role == "assistant"), default=-1)
    fitted = list(messages)
    newly_skipped: list[Media] = []
    for place, message in enumerate(messages):
        if type(message.content) is str or not has_media(message):
            continue
        fitter = _Fitter(forms if message.role in ("user", "tool") else (), provider)
        fitted[place] = structs.replace(message, content=[fitter.fit(part) for part in message.parts])
        if place > last_answer:
            newly_skipped += fitter.skipped
    for media in newly_skipped[:_MAX_NOTICES]:
        emit(Notice("part_skipped", f"{named(media)} was left out: {_why_skipped(media)}."))
    return fitted


class _Fitter:
    """Fits the parts of one message, and notes the attachments that it has `skipped`."""

    def __init__(self, forms: Container[str], provider: str) -> None:
        self._forms = forms
        self._provider = provider
        self.skipped: list[Media] = []

    def fit(self, part: Part) -> Part:
        if type(part) is Media:
            return self._fit_media(part)
        if type(part) is ToolResult:
            return self._fit_result(part)
        return part

    def _fit_result(self, result: ToolResult) -> ToolResult:
        fitted = [self._fit_media(media) for media in result.media]
        texts = [result.content, *(each.text for each in fitted if type(each) is Text)]
        kept = tuple(each for each in fitted if type(each) is Media)
        return structs.replace(result, content="\n".join(filter(None, texts)), media=kept)

    def _fit_media(self, media: Media) -> Media | Text:
        media = _normalised(media)
        text = _as_text(media)
        if text is not None:
            return Text(labelled_data("An attached file", {"name": media.name, "text": text}).text)
        form = form_of(media)
        is_held_elsewhere = not media.data and media.provider not in (None, self._provider)
        if form and form in self._forms and not is_held_elsewhere:
            return media
        self.skipped.append(media)
        return Text(f"[{named(media)} was left out: {_why_skipped(media)}.]")


def _normalised(media: Media) -> Media:
    """With a data URL as plain data, and a media type as APIs spell it."""
    url = media.url or ""
    inline = _DATA_URL.match(url)
    if inline:
        media = structs.replace(media, media_type=inline[1], data=url[inline.end() :], url=None)
    media_type = (media.media_type or "").partition(";")[0].strip().lower()
    if media_type == "image/jpg":
        media_type = "image/jpeg"
    return structs.replace(media, media_type=media_type or None)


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
    if "\0" in text or (may_be_text and text.startswith("%PDF-")):
        return None
    return text


def _is_labelled_text(media: Media) -> bool:
    return bool(_TEXT_TYPE.fullmatch(media.media_type or ""))


def _why_skipped(media: Media) -> str:
    if media.data and _is_labelled_text(media):
        return "it is not text in UTF-8"
    return f"the model cannot read this {media.kind}"
