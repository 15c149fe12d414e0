"""Turns what `add` was given into documents that are ready to embed. Everything here blocks."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import json

from roundel.errors import UsageError
from roundel.knowledge import formats
from roundel.knowledge.documents import Document, Passage, UnreadableError
from roundel.knowledge.splitting import clean, one_line, split
from roundel.knowledge.words import tags_of

MAX_ID = 512
_MAX_LABELS_BYTES = 16 << 10
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


class File(NamedTuple):
    """A file that is yet to be read. `folder` is the one that it was found in, if it was not named itself."""

    id: str
    path: Path
    folder: Path | None = None

    @property
    def is_skipped(self) -> bool:
        return self.folder is not None and not formats.is_document(self.id) and not self.path.is_dir()


class Prepared(NamedTuple):
    """A document in passages. `digest` changes whenever anything that is stored of it does."""

    id: str
    title: str | None
    url: str | None
    metadata: str
    tags: list[int]
    passages: list[Passage]
    digest: str
    note: str | None


def find_sources(given: Sequence[object]) -> list[Document | File]:
    """Raises `UsageError` for a mistake in the call, before anything is added."""
    sources: dict[str, Document | File] = {}
    for each in given:
        for source in _sources(each):
            if sources.setdefault(source.id, source) is not source:
                raise UsageError(f"Two of the documents have the id {source.id!r}. Give each its own.")
    return list(sources.values())


def is_id(id: object) -> bool:
    return isinstance(id, str) and 0 < len(id) <= MAX_ID and not id.isspace() and "\n" not in id and _is_storable(id)


def _is_storable(text: str) -> bool:
    return "\0" not in text and text == text.encode(errors="replace").decode()


def _sources(given: object) -> Iterator[Document | File]:
    if isinstance(given, Document):
        check_document(given)
        yield given
    elif isinstance(given, os.PathLike):
        path = Path(given).expanduser()
        if path.is_dir():
            yield from _files_in(path)
        else:
            yield File(_file_id(path.name), path)
    else:
        raise UsageError(
            f"add takes Document(id, content) and Path(file_or_folder), each as an argument of its own, "
            f"not {type(given).__name__}. It never fetches a URL."
        )


def check_document(document: Document) -> None:
    if not is_id(document.id):
        raise UsageError(f"A document's id is one line of 1 to {MAX_ID} characters, not {document.id!r:.60}.")
    if not isinstance(document.content, str | bytes):
        raise UsageError(f"The content of {document.id!r} must be str or bytes, not {type(document.content).__name__}.")
    for label in (document.title, document.url):
        if label is not None and not (isinstance(label, str) and _is_storable(label)):
            raise UsageError(f"The title and the url of {document.id!r} must be text.")
    if not isinstance(document.metadata, Mapping):
        raise UsageError(f"The metadata of {document.id!r} must be a dict.")
    tags_of(document.metadata)
    if len(json.encode([document.url, dict(document.metadata)])) > _MAX_LABELS_BYTES:
        raise UsageError(f"The url and metadata of {document.id!r} are over {_MAX_LABELS_BYTES >> 10} KiB.")


def _files_in(folder: Path) -> Iterator[File]:
    unreadable_folders: list[OSError] = []
    for root, folders, files in os.walk(folder, onerror=unreadable_folders.append):
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        links = [name for name in folders if Path(root, name).is_symlink()]
        for name in sorted(name for name in [*files, *links] if not _is_clutter(name)):
            path = Path(root, name)
            yield File(_file_id(path.relative_to(folder).as_posix()), path, folder)
    for error in unreadable_folders:
        yield File(_file_id(Path(error.filename).relative_to(folder).as_posix()), Path(error.filename), folder)


def _is_clutter(name: str) -> bool:
    """What systems and editors leave beside people's files."""
    return name.startswith((".", "~$")) or name in _CLUTTER


def _file_id(name: str) -> str:
    """A file's name as an id. It is the same on macOS, which stores accents apart from their letters."""
    return clean(name.encode(errors="replace").decode()).replace("\n", " ")


def prepare(source: Document | File) -> Prepared:
    """Read a document and split it into passages. Raises `UnreadableError`."""
    document = Document(source.id, _read(source)) if isinstance(source, File) else source
    reading = formats.read(document.id, document.content)
    passages, own_title = split(reading)
    title = one_line(document.title) if document.title else own_title
    return prepared(document.id, passages, title, document.url, document.metadata)._replace(note=reading.note)


def prepared(
    id: str, passages: list[Passage], title: str | None, url: str | None, metadata: Mapping[str, Any]
) -> Prepared:
    tags = [tag for each in tags_of(metadata).values() for tag in each]
    encoded = json.encode(dict(metadata), order="deterministic").decode()
    return Prepared(id, title, url, encoded, tags, passages, digest_of([title, url, encoded, passages]), None)


def digest_of(value: object) -> str:
    return hashlib.blake2s(json.encode(value), digest_size=16).hexdigest()


def _read(file: File) -> bytes:
    path = file.path
    try:
        if len(file.id) > MAX_ID:
            raise UnreadableError(f"has a path of more than {MAX_ID} characters.")
        if file.folder and not path.resolve().is_relative_to(file.folder.resolve()):
            raise UnreadableError("is a link that leads out of its folder. Add what it leads to by its own path.")
        formats.check_size(path.stat().st_size)
        if not path.is_file():
            raise UnreadableError("is not a file, nor a folder that can be read.")
        return path.read_bytes()
    except (OSError, RuntimeError) as error:  # the second is a loop of links
        raise UnreadableError(f"cannot be read: {getattr(error, 'strerror', error)}.") from error
