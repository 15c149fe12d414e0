"""What every API's request is written from, and the repairs that they all need."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, json

from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import OutputFormat
from roundel.content.messages import Message, ToolResult
from roundel.errors import UsageError
from roundel.protocols.models import UNKNOWN, Model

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
    accepts: Model = UNKNOWN

    @property
    def forces_a_call(self) -> bool:
        return bool(self.tools) and self.options.tool_choice not in (None, "auto", "none")

    def provider_tools(self, named: Mapping[str, Json]) -> list[Json]:
        """The provider's own tools in its own format. `named` holds those that this API knows by a plain name."""
        tools = []
        for tool in self.options.provider_tools:
            if isinstance(tool, Mapping):
                tools.append(dict(tool))
            elif isinstance(tool, str) and tool in named:
                tools.append(named[tool])
            else:
                others = " or ".join(map(repr, named)) or "OpenAIResponses or Anthropic"
                raise UsageError(
                    f"This API has no provider tool {tool!r}. Use {others}, or a dict in the provider's own format."
                )
        return tools

    def settings(self, *names: str) -> Json:
        """Those of the named options that are set."""
        options = self.options
        given = {}
        for name in names:
            value = getattr(options, name)
            if value is not None:
                given[name] = value
        return given

    def instructions(self, described: OutputFormat | None = None) -> str:
        """The instructions, and in words the output format that the API cannot be trusted to enforce."""
        given = self.options.instructions or ""
        if described is None:
            return given
        shape = f" that fits this JSON Schema: {json.encode(described.schema).decode()}" if described.schema else "."
        return f"{given}\n\nAnswer with nothing but a JSON object{shape}".lstrip()


def add_extra(body: Json, extra: Mapping[str, Any]) -> None:
    """Extra fields win. But `tools` and `include` join ours, and so does an object, unless ours has a `type`."""
    for name, value in extra.items():
        ours = body.get(name)
        if name in ("tools", "include") and type(ours) is list and isinstance(value, list | tuple):
            body[name] = [*ours, *(each for each in value if each not in ours)]
        elif type(ours) is dict and type(value) is dict and "type" not in ours:
            body[name] = ours | value
        else:
            body[name] = value


def wire_id(call_id: str, accepted: str) -> str:
    """A call's id if it matches the pattern, or else nine characters that stand for it in every request."""
    if re.fullmatch(accepted, call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def wire_name(name: str) -> str:
    """A call's name as APIs accept it back. A model can invent any name, which must not break every later turn."""
    return _NOT_IN_A_NAME.sub("_", name)[:128] or "unnamed"


def result_text(result: ToolResult) -> str:
    """A result for an API that has no flag for failure."""
    return f"Error: {result.content}" if result.is_error else result.content
