"""Reads the YAML at the top of a Markdown file."""

import re
from typing import Any

import yaml  # type: ignore[import-untyped]

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.{0,20000}?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)


def split_front_matter(text: str, *, strict: bool = False) -> tuple[dict[str, Any], str]:
    """The fields, with every value as text, and the rest. Faulty YAML is part of the rest, or if `strict` raises."""
    found = _FRONT_MATTER.match(text)
    if found is None:
        return {}, text
    try:
        fields = yaml.load(found[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        if strict:
            raise
        return {}, text
    if not isinstance(fields, dict):
        return {}, text
    return {key: value for key, value in fields.items() if isinstance(value, str)}, text[found.end() :]
