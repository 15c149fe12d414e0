"""Reads files of each kind into Markdown. Everything here blocks, and PDFium may run on only one thread."""

import codecs
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from roundel.knowledge.documents import MAX_CHARACTERS, MAX_FILE_BYTES, UnreadableError

_MAX_UNPACKED_BYTES = 64 << 20
_OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_CONTENT = "head, title, script, style, template, noscript, nav, svg, iframe, body > footer"
_HEADINGS = ":is(h1, h2, h3, h4, h5, h6)"
_LOOKS_LIKE_MARKDOWN = re.compile(r"(?m)^[ \t]*(?=#{1,6}(?:\s|$)|```|~~~)")
_WRAPPED_LINE = re.compile(r"(?<![.!?:\u3002])\r\n")
_OLD_WORD = "is in Word's old format. Save it as .docx."


class Part(NamedTuple):
    """A stretch of a document. Only in Markdown are headings looked for."""

    text: str
    is_markdown: bool = True
    heading: str | None = None
    page: int | None = None


class Reading(NamedTuple):
    """A document's text. `note` says what of it could not be read."""

    parts: list[Part]
    title: str | None = None
    note: str | None = None


def is_document(name: str) -> bool:
    """Whether a file of this name, found in a folder, is meant to be read."""
    return _suffix(name) in _READERS


def read(name: str, content: str | bytes) -> Reading:
    """A file's text. Raises `UnreadableError`."""
    suffix = _suffix(name)
    if isinstance(content, str):
        _check_length(len(content))
        if _READERS.get(suffix) is _html:
            return _from_html(content)
        return Reading([Part(content, is_markdown=suffix != ".txt")])
    check_size(len(content))
    if not content:
        raise UnreadableError("is empty.")
    reader = _reader_for(suffix, content)
    try:
        reading = reader(content)
    except UnreadableError:
        raise
    except Exception as error:  # the parsers' errors share no base
        raise UnreadableError(f"is damaged, or is not what its name says ({type(error).__name__}).") from error
    _check_length(sum(len(part.text) for part in reading.parts))
    return reading


def _reader_for(suffix: str, content: bytes) -> Callable[[bytes], Reading]:
    # Downloads often have the wrong ending, or none.
    if content.startswith(b"%PDF-"):
        return _pdf
    if not suffix:
        return _markdown
    if suffix not in _READERS:
        raise UnreadableError("is of a kind that cannot be read. Add .txt, .md, .html, .pdf or .docx files.")
    return _READERS[suffix]


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableError(f"is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")


def decode(data: bytes, declared: str | None = None) -> str:
    """Text in the encoding that it names, or UTF-8. A guess at any other could silently garble it."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), declared or "utf-8")
    try:
        text = data.decode(encoding)
    except (UnicodeDecodeError, LookupError):
        raise UnreadableError(f"is not text in {encoding.upper()}. Save it as UTF-8.") from None
    if "\0" in text.rstrip("\0"):
        raise UnreadableError("is not text, or is UTF-16 with no byte order mark. Save it as UTF-8.")
    return text


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise UnreadableError(f"has more than {MAX_CHARACTERS:,} characters. Split it.")


def _text(data: bytes) -> Reading:
    if data.startswith(b"{\\rtf"):
        raise UnreadableError("is rich text (RTF). Save it as plain text or .docx.")
    return Reading([Part(decode(data), is_markdown=False)])


def _markdown(data: bytes) -> Reading:
    return Reading([Part(decode(data))])


def _html(data: bytes) -> Reading:
    import webencodings  # type: ignore[import-untyped]
    from bs4.dammit import EncodingDetector

    # Pages are written for browsers, to which a name such as ISO-8859-1 means a larger set than it does to Python.
    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(data, is_html=True) or "utf-8")
    if declared is None or declared.name.startswith("utf-16"):  # in UTF-16, the name could not have been read
        return _from_html(decode(data))
    return _from_html(decode(data, declared.codec_info.name))


def _from_html(html: str) -> Reading:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    class Converter(MarkdownConverter):
        def escape(self, text: str, parent_tags: set[str]) -> str:
            """Keep a paragraph such as "# of days" from reading as a heading. In a cell or a heading it cannot."""
            if "_inline" in parent_tags:
                return text
            return _LOOKS_LIKE_MARKDOWN.sub(r"\g<0>\\", text)

    with warnings.catch_warnings(action="ignore"):  # that a short page looks like a file's name, and the like
        page = BeautifulSoup(html, "lxml")
    title = None
    if page.head and page.head.title:
        title = page.head.title.get_text(" ", strip=True)
    _keep_only_content(page)
    converter = Converter(
        heading_style="ATX",
        bullets="-",
        strip=["img"],
        table_infer_header=True,
        wrap=True,
        wrap_width=None,
    )
    try:
        return Reading([Part(converter.convert_soup(page.main or page))], title or None)
    except RecursionError:
        raise UnreadableError("has elements that are nested too deeply.") from None


def _keep_only_content(page: Any) -> None:
    """Remove scripts, navigation and hidden elements. What a reader can unfold, such as an answer in a FAQ, stays."""
    unfolded = {id for button in page.select("[aria-controls]") for id in button["aria-controls"].split()}
    hidden = page.select("[hidden]:not([hidden=until-found], [role=tabpanel])")
    for element in [*page.select(_NOT_CONTENT), *(each for each in hidden if each.get("id") not in unfolded)]:
        element.extract()
    for element in page.select(f"{_HEADINGS} :is(a, b, strong, i, em)"):
        if element.name == "a" and not any(map(str.isalnum, element.get_text())):  # a link to the heading itself
            element.extract()
        else:
            element.unwrap()


def _word(data: bytes) -> Reading:
    import mammoth  # type: ignore[import-untyped]

    if data.startswith(_OFFICE_CONTAINER):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise UnreadableError("is encrypted. Save a copy that has no password.")
        raise UnreadableError(_OLD_WORD)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(each.file_size for each in archive.infolist() if "/media/" not in each.filename) > _MAX_UNPACKED_BYTES:
            raise UnreadableError(f"unpacks to more than {_MAX_UNPACKED_BYTES >> 20} MiB. Split it.")
    converted = mammoth.convert_to_html(
        io.BytesIO(data),
        style_map="p[style-name='Title'] => h1:fresh",
        convert_image=lambda image: [],
        external_file_access=False,
    )
    return _from_html(converted.value)


def _old_word(data: bytes) -> Reading:
    raise UnreadableError(_OLD_WORD)


def _pdf(data: bytes) -> Reading:
    import pypdfium2  # type: ignore[import-untyped]

    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnreadableError("is encrypted. Save a copy that has no password.") from None
        raise
    with pdf:
        return _pages(pdf, pypdfium2.raw.FPDF_PAGEOBJ_IMAGE)


def _pages(pdf: Any, image: int) -> Reading:
    bookmarks: dict[int, list[tuple[str, str]]] = {}
    for index, title, path in _bookmarks(pdf):
        bookmarks.setdefault(index, []).append((title, path))
    parts: list[Part] = []
    scanned: list[int] = []
    heading: str | None = None
    characters = 0
    for index, page in enumerate(pdf):
        # PDFium marks a hyphen that only breaks a line.
        text = page.get_textpage().get_text_bounded().replace("\x02", "").replace("\ufffe", "")
        if not text.strip() and any(True for _ in page.get_objects([image])):
            scanned.append(index + 1)
        page.close()
        characters += len(text)
        _check_length(characters)
        for title, path in bookmarks.get(index, ()):
            line = re.search(rf"(?m)^[\d. ]*{re.escape(title)}\s*$", text)
            if line:
                parts.append(_page_part(text[: line.start()], heading, index))
                text = text[line.end() :]
            heading = path
        parts.append(_page_part(text, heading, index))
    if scanned and not any(part.text.strip() for part in parts):
        raise UnreadableError("is a scan: its pages are pictures with no text. Run it through OCR first.")
    note = None
    if scanned:
        note = f"has pages that are only pictures, and were left out: {', '.join(map(str, scanned))}."
    return Reading(parts, pdf.get_metadata_value("Title").strip() or None, note)


def _page_part(text: str, heading: str | None, index: int) -> Part:
    return Part(_WRAPPED_LINE.sub(" ", text), is_markdown=False, heading=heading, page=index + 1)


def _bookmarks(pdf: Any) -> Iterator[tuple[int, str, str]]:
    """Each bookmark's page index, its title, and the path of titles that leads to it."""
    path: list[str] = []
    for bookmark in pdf.get_toc():
        title = bookmark.get_title().strip()
        path[bookmark.level :] = [title]
        destination = bookmark.get_dest()
        index = destination.get_index() if destination else None
        if title and index is not None:
            yield index, title, " > ".join(path)


_READERS: dict[str, Callable[[bytes], Reading]] = {
    ".txt": _text,
    ".md": _markdown,
    ".markdown": _markdown,
    ".mdx": _markdown,
    ".html": _html,
    ".htm": _html,
    ".pdf": _pdf,
    ".docx": _word,
    ".doc": _old_word,
}
