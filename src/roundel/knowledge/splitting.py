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


def split(reading: Reading) -> Split:
    """Raises `UnreadableError` if there is no text."""
    title = reading.title
    passages: list[Passage] = []
    for part in reading.parts:
        text = clean(part.text)
        sections = [(part.heading and one_line(part.heading), text)]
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


def _sections(markdown: str) -> Iterator[tuple[str | None, str]]:
    """The text under each heading, with the path of headings that leads to it."""
    lines = markdown.split("\n")
    tokens = _blocks.parse(markdown)
    above: list[tuple[int, str]] = []
    start = 0

    def section(end: int, next_level: int) -> tuple[str | None, str]:
        body = "\n".join(lines[start:end])
        if above and not body.strip() and next_level <= above[-1][0]:  # nothing else would hold this heading's words
            body = above[-1][1]
        return one_line(" > ".join(words for _, words in above)) or None, body

    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            level, words = int(token.tag[1]), tokens[index + 1].content
            if len(words) <= _MAX_HEADING:  # otherwise it is a paragraph that has a line of dashes under it
                yield section(token.map[0], level)
                above = [*(each for each in above if each[0] < level), (level, words)]
                start = token.map[1]
    yield section(len(lines), 0)


def _opening_heading(markdown: str, sections: list[tuple[str | None, str]]) -> str | None:
    first = markdown.lstrip().partition("\n")[0]
    return sections[1][0] if len(sections) > 1 and not sections[0][1] and not first.startswith("##") else None


def _pieces(text: str, part: Part) -> list[str]:
    text = text.strip()
    size = len(text.encode())
    if size <= PASSAGE_BYTES:
        return [text] if text else []
    most = PASSAGE_BYTES * len(text) // size
    # Even halves, not a full passage and a scrap that says too little to be judged by.
    least = len(text) // 2 if size <= 2 * PASSAGE_BYTES else most
    splitter = (MarkdownSplitter if part.is_markdown else TextSplitter)((least, most))
    # A stretch at a time: the splitter's work grows with the square of a paragraph's length.
    pieces: list[str] = []
    start, stretch = 0, most * _PASSAGES_AT_ONCE
    while len(text) - start > stretch:
        found = splitter.chunk_indices(text[start : start + stretch])
        cut_short = found.pop()[0] if len(found) > 1 else stretch
        pieces += [piece for _, piece in found]
        start += cut_short
    return pieces + splitter.chunks(text[start:])
