"""What shapes a model's answer, besides the messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

from msgspec import Struct, structs


class ToolSpec(Struct, frozen=True):
    """A tool as the model sees it. Passed as a tool, it is only declared: its calls come back to the caller."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # asks a provider that can to hold the model to the schema

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments, also for a tool that takes none."""
        return self.parameters or {"type": "object", "properties": {}}


class Offer:
    """The base of `Tool` and `ToolSource`. Those are in a higher layer, so options cannot name them directly."""


ToolLike: TypeAlias = Callable[..., Any] | Offer | ToolSpec | dict[str, Any]
"""What a `tools` list may hold."""


class OptionChanges(TypedDict, total=False):
    """The fields of `ChatOptions`, so that type checkers can check a call of `replace`."""

    instructions: str | None
    model: str | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    seed: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    reasoning_effort: str | None
    stop: Sequence[str]
    tools: Sequence[ToolLike]
    provider_tools: Sequence[str | Mapping[str, Any]]
    tool_choice: str | None
    parallel_tool_calls: bool | None
    response_format: Any
    conversation_id: str | None
    extra_body: Mapping[str, Any] | None
    extra_headers: Mapping[str, str] | None


class ChatOptions(Struct, frozen=True, kw_only=True):
    """Options for one call, or an agent's defaults. `None` leaves the choice to the provider.

    `tools` holds functions, `Tool`s, `ToolSpec`s or `ToolSource`s. `tool_choice` is "auto", "none", "required" or a
    tool's name. `response_format` is a type, a JSON Schema or an `OutputFormat`. `extra_body` and `extra_headers`
    are added to the provider's request as they are. `provider_tools` are those that the provider runs itself:
    "web_search", "code_execution", or a dict in the provider's own format.
    """

    instructions: str | None = None
    model: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    reasoning_effort: str | None = None
    stop: Sequence[str] = ()
    tools: Sequence[ToolLike] = ()
    provider_tools: Sequence[str | Mapping[str, Any]] = ()
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    response_format: Any = None
    conversation_id: str | None = None
    extra_body: Mapping[str, Any] | None = None
    extra_headers: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            structs.force_setattr(self, "stop", (self.stop,))
        if self.provider_tools and isinstance(self.provider_tools, str | Mapping):
            structs.force_setattr(self, "provider_tools", (self.provider_tools,))

    def replace(self, **changes: Unpack[OptionChanges]) -> "ChatOptions":
        """A copy with some fields changed."""
        return structs.replace(self, **changes)

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in structs.asdict(self).items() if value not in (None, (), [])}

    def merge(self, call: "ChatOptions") -> "ChatOptions":
        """These defaults with a call's options on top: its single values win, and the rest is joined."""
        if call is NO_OPTIONS:
            return self
        changes = call.given()
        changes["instructions"] = "\n\n".join(filter(None, (self.instructions, call.instructions))) or None
        changes["tools"] = (*self.tools, *(call.tools or ()))
        changes["stop"] = tuple(dict.fromkeys((*(self.stop or ()), *(call.stop or ()))))
        if call.provider_tools and self.provider_tools:
            added = [each for each in call.provider_tools if each not in self.provider_tools]
            changes["provider_tools"] = (*self.provider_tools, *added)
        for name in ("extra_body", "extra_headers"):
            if name in changes:
                changes[name] = {**(getattr(self, name) or {}), **changes[name]}
        return self.replace(**changes)


NO_OPTIONS = ChatOptions()
