"""Skills in the Agent Skills format: instructions and files that a model loads when it needs them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml  # type: ignore[import-untyped]
from msgspec import json

from roundel.errors import ToolError, UsageError
from roundel.knowledge.documents import UnreadableError
from roundel.knowledge.formats import decode
from roundel.knowledge.front_matter import split_front_matter
from roundel.tools.base import Tool, ToolSource
from roundel.tools.function import FunctionTool

_MAX_FILE_BYTES = 256 << 10
_MAX_LISTED = 200
_MAX_DESCRIPTION = 1024
_NAME = re.compile(r"(?=.{1,64}$)[^\W_]+(-[^\W_]+)*")
_INSTRUCTIONS = "When a task fits one of these skills, call `load_skill` with its name first, and follow what it says."


class _Skill(NamedTuple):
    name: str
    description: str
    body: str
    folder: Path


class Skills(ToolSource):
    """The skills in a folder, each a folder with a SKILL.md, for a `tools` list. It reads those now, so make it once.

    The model sees their names and descriptions, and loads the rest. Skills have the operator's authority. It can read
    only text files inside a skill's folder, and no script is run.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._skills: dict[str, _Skill] = {}
        for file in _skill_files(Path(folder).expanduser()):
            skill = _read_skill(file)
            if self._skills.setdefault(skill.name, skill) is not skill:
                raise UsageError(f"Two skills in {folder} are named {skill.name!r}.")
        load = FunctionTool(self._load, "load_skill")
        catalogue = [f"- {skill.name}: {skill.description}" for skill in self._skills.values()]
        load.instructions = "\n".join([_INSTRUCTIONS, *catalogue])
        self._tools: list[Tool] = [load, FunctionTool(self._read, "read_skill_file")]

    async def list_tools(self) -> Sequence[Tool]:
        return self._tools

    def _load(self, name: str) -> str:
        """Get a skill's instructions, and the list of its files.

        Args:
            name: The skill's name.
        """
        skill = self._find(name)
        files = _files_of(skill.folder)[:_MAX_LISTED]
        if not files:
            return skill.body
        return f"{skill.body}\n\nFiles, for `read_skill_file`: {json.encode(files).decode()}"

    def _read(self, name: str, path: str) -> str:
        """Read one of a skill's files.

        Args:
            name: The skill's name.
            path: The file's path inside the skill, such as references/forms.md.
        """
        file = _inside(self._find(name).folder, path)
        if file is None:
            raise ToolError("The skill has no such file. `load_skill` lists its files.")
        try:
            return _read_text(file)
        except UnreadableError as error:
            raise ToolError(f"That file {error}") from error

    def _find(self, name: str) -> _Skill:
        if name not in self._skills:
            raise ToolError(f"There is no such skill. Choose from: {', '.join(self._skills)}.")
        return self._skills[name]


def _skill_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    files = _skill_files_in(folder)  # it may be one skill's own folder
    if not files:
        subfolders = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        files = [file for subfolder in subfolders for file in _skill_files_in(subfolder)]
    if not files:
        raise UsageError(f"{folder} has no skills. Each is a folder in it that has a SKILL.md.")
    return files


def _skill_files_in(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if file.name.lower() == "skill.md"]


def _read_skill(file: Path) -> _Skill:
    try:
        fields, body = split_front_matter(_read_text(file), strict=True)
    except UnreadableError as error:
        raise UsageError(f"{file} {error}") from error
    except yaml.YAMLError as error:
        raise UsageError(
            f"The top of {file} is not valid YAML. Put a value that has ': ' in quotes. {error}"
        ) from error
    name = unicodedata.normalize("NFKC", fields.get("name", "")).strip()
    description = " ".join(fields.get("description", "").split())
    if not name or not description:
        raise UsageError(f"{file} must begin with a `name:` and a `description:`, between two lines of ---.")
    if not _NAME.fullmatch(name) or name != name.lower():
        raise UsageError(f"The name in {file} must be up to 64 lower-case letters, digits and single hyphens.")
    if len(description) > _MAX_DESCRIPTION:
        raise UsageError(f"The description in {file} is longer than {_MAX_DESCRIPTION:,} characters.")
    return _Skill(name, description, body.strip() or description, file.parent.resolve())


def _read_text(file: Path) -> str:
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise UnreadableError(f"is larger than {_MAX_FILE_BYTES >> 10} KiB.")
        return decode(file.read_bytes()).replace("\r\n", "\n")
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror}.") from error


def _inside(folder: Path, path: str) -> Path | None:
    """The file, unless it is hidden, or outside the folder once links are followed."""
    try:
        file = (folder / path).resolve()
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        return file if file.is_file() and not is_hidden else None
    except (OSError, RuntimeError, ValueError):
        return None


def _files_of(folder: Path) -> list[str]:
    paths = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__", "node_modules"))]
        paths += [Path(root, name).relative_to(folder).as_posix() for name in names]
    return [path for path in sorted(paths) if path.lower() != "skill.md" and _inside(folder, path)]
