"""The page and its files. Their folder is named for their content, so a browser fetches each only once."""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath
from typing import NamedTuple

# Not from `mimetypes`, which asks the operating system: a browser refuses a module of the wrong type.
_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}


class File(NamedTuple):
    body: bytes
    media_type: str
    is_lasting: bool = False
    """Whether its path will never have other content."""


@cache
def page_files() -> dict[str, File]:
    """By their paths under the console's. The page's own is empty."""
    found = dict(sorted(_files_in(files(__package__) / "static", "")))
    digest = hashlib.blake2s(repr(found).encode(), digest_size=6).hexdigest()
    folder = f"_console/{digest}/"
    page = found.pop("index.html")
    served = {folder + path: file._replace(is_lasting=True) for path, file in found.items()}
    served[""] = page._replace(body=page.body.replace(b"{files}/", folder.encode()))
    return served


def _files_in(folder: Traversable, path: str) -> Iterator[tuple[str, File]]:
    for file in folder.iterdir():
        suffix = PurePath(file.name).suffix
        if file.is_dir():
            yield from _files_in(file, f"{path}{file.name}/")
        elif suffix in _TYPES:
            yield path + file.name, File(file.read_bytes(), _TYPES[suffix])
