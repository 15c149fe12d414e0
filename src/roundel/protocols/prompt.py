"""What every API's request is written from, and the repairs that they all need."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, json

from roundel.chat.messages import Message, ToolResult
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import OutputFormat

Json = dict[str, Any]
TOOL_MODES = ("auto", "none", "required")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Prompt(Struct, frozen=True):
    """One request to a model. `issuer` names its endpoint: only reasoning stored under that name is sent back."""

    model: str
    messages: Sequence[Message]
    options: ChatOptions
    tools: Sequence[ToolSpec]
    issuer: str

    def settings(self, *names: str) -> Json:
        """Those of the named options that are set."""
        return {name: value for name in names if (value := getattr(self.options, name)) is not None}

    def instructions(self, described: OutputFormat | None = None) -> str:
        """The instructions, and in words the output format that the API cannot be trusted to enforce."""
        given = self.options.instructions or ""
        if described is None:
            return given
        shape = f" that fits this JSON Schema: {json.encode(described.schema).decode()}" if described.schema else "."
        return f"{given}\n\nAnswer with nothing but a JSON object{shape}".lstrip()


def wire_id(call_id: str, accepted: str) -> str:
    """A call's id if it matches the pattern, or else nine characters that stand for it in every request."""
    return call_id if re.fullmatch(accepted, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def wire_name(name: str) -> str:
    """A call's name as APIs accept it back. A model can invent any name, which must not break every later turn."""
    return _NOT_IN_A_NAME.sub("_", name)[:128] or "unnamed"


def result_text(result: ToolResult) -> str:
    """A result for an API that has no flag for failure."""
    return f"Error: {result.content}" if result.is_error else result.content
