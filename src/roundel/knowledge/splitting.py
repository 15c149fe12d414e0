"""Splits a document into passages: at its pages and headings, and then between paragraphs or sentences."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt
from semantic_text_splitter import MarkdownSplitter, TextSplitter

from roundel.knowledge.documents import Passage, UnreadableError
from roundel.knowledge.formats import Part, Reading
from roundel.knowledge.front_matter import split_front_matter

PASSAGE_BYTES = 1200
"""In UTF-8, which follows a text's tokens more closely than its characters do. It is about 250 tokens of English."""
_PASSAGES_AT_ONCE = 12
_MAX_HEADING = 300
_LINE_END = re.compile(r"\r\n?|[\x0b\x0c\x85\u2028\u2029]")
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff\ud800-\udfff]")
_BLANK_LINES = re.compile(r"\n{3,}")
_EMBEDDED_FILE = re.compile(r"(?m)^\[[^\]\n]{1,100}\]: <?data:\S+$|(?<=\]\()data:[^\s)]+")
_blocks = MarkdownIt("commonmark").disable("inline")


class Split(NamedTuple):
    """A document's passages, and the title that it gives itself."""

    passages: list[Passage]
    title: str | None


class _Section(NamedTuple):
    """`heading` is the path of headings that leads to the text."""

    heading: str | None
    body: str


def split(reading: Reading) -> Split:
    """Split a document. Raises `UnreadableError` if it has no text."""
    title = reading.title
    passages: list[Passage] = []
    for part in reading.parts:
        text = clean(part.text)
        sections = [_Section(part.heading and one_line(part.heading), text)]
        if part.is_markdown:
            fields, text = split_front_matter(_EMBEDDED_FILE.sub("", text))
            sections = list(_sections(text))
            title = title or str(fields.get("title") or "") or _opening_heading(text, sections)
        for heading, body in sections:
            passages += [Passage(piece, heading, part.page) for piece in _pieces(body, part)]
    if not passages:
        raise UnreadableError("has no text.")
    return Split(passages, one_line(title) if title else None)


def clean(text: str) -> str:
    """The same text, whichever editor and system saved it."""
    visible = _INVISIBLE.sub("", _LINE_END.sub("\n", text)).replace("\xa0", " ")
    lines = [line.rstrip() for line in unicodedata.normalize("NFC", visible).split("\n")]
    return _BLANK_LINES.sub("\n\n", "\n".join(lines)).strip("\n")


def one_line(text: str) -> str:
    return " ".join(clean(text).split())[:_MAX_HEADING]


class _Heading(NamedTuple):
    level: int
    words: str


def _sections(markdown: str) -> Iterator[_Section]:
    """The text under each heading, starting with what comes before the first."""
    lines = markdown.split("\n")
    tokens = _blocks.parse(markdown)
    above: list[_Heading] = []
    start = 0

    def section(end: int, next_level: int) -> _Section:
        body = "\n".join(lines[start:end])
        if above and not body.strip() and next_level <= above[-1].level:  # nothing else would hold this heading's words
            body = above[-1].words
        path = one_line(" > ".join(heading.words for heading in above))
        return _Section(path or None, body)

    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            heading = _Heading(int(token.tag[1]), tokens[index + 1].content)
            if len(heading.words) <= _MAX_HEADING:  # otherwise it is a paragraph that has a line of dashes under it
                yield section(token.map[0], heading.level)
                above = [outer for outer in above if outer.level < heading.level]
                above.append(heading)
                start = token.map[1]
    yield section(len(lines), 0)


def _opening_heading(markdown: str, sections: list[_Section]) -> str | None:
    """The top-level heading with which a document begins, if it does."""
    if len(sections) < 2 or sections[0].body or markdown.lstrip().startswith("##"):
        return None
    return sections[1].heading


def _pieces(text: str, part: Part) -> list[str]:
    text = text.strip()
    if not text:
        return []
    size = len(text.encode())
    if size <= PASSAGE_BYTES:
        return [text]
    most = PASSAGE_BYTES * len(text) // size
    # Even halves, not a full passage and a scrap that says too little to be judged by.
    least = len(text) // 2 if size <= 2 * PASSAGE_BYTES else most
    splitter_type = MarkdownSplitter if part.is_markdown else TextSplitter
    splitter = splitter_type((least, most))
    # A stretch at a time: the splitter's work grows with the square of a paragraph's length.
    pieces: list[str] = []
    start = 0
    stretch = most * _PASSAGES_AT_ONCE
    while len(text) - start > stretch:
        found = splitter.chunk_indices(text[start : start + stretch])
        if len(found) > 1:  # the stretch may have cut its last piece short, so the next one begins with that
            offset, _ = found.pop()
            start += offset
        else:
            start += stretch
        pieces += [piece for _, piece in found]
    return pieces + splitter.chunks(text[start:])
