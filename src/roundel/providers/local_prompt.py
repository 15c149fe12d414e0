"""How the embedded model is told about tools, and how its calls are read.

Many chat templates drop tools, so none is relied on: tools, calls and results travel as plain text, and a grammar
lets the model write only calls that name a real tool and fit its schema.

With tools, each reply begins by naming its action, also when that is only to speak. Left to choose between a call and
plain prose, a small model slides into prose and makes up what the tool would have told it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from msgspec import json

from roundel.chat.builder import ReplyBuilder
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import output_format
from roundel.content.messages import Message
from roundel.errors import UsageError

ACTION = "Action: "
SAY = "say:"  # no tool's name has a colon
_ANY_TEXT = r"/(.|\n)+/"
# Free whitespace lets a small model pad for ever. Keywords that the engine lacks are left to our own validation.
_GUIDANCE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


def usable_tools(tools: Sequence[ToolSpec], choice: str | None, messages: Sequence[Message]) -> Sequence[ToolSpec]:
    """The tools that the model may call now."""
    if choice == "none":
        return ()
    if choice in (None, "auto") and _is_looping(messages):
        return ()
    if choice in (None, "auto", "required"):
        return tools
    named = [tool for tool in tools if tool.name == choice]
    if not named:
        raise UsageError(f"tool_choice names {choice!r}, which is not among the tools.")
    return named


def _is_looping(messages: Sequence[Message]) -> bool:
    """A small model that has made one call twice, with one result, goes on doing so until it is made to answer."""
    last = messages[-4:]
    if [message.role for message in last] != ["assistant", "tool"] * 2:
        return False
    texts = [_text(message) for message in last]
    return texts[:2] == texts[2:]


def transcript(messages: Sequence[Message], options: ChatOptions, tools: Sequence[ToolSpec]) -> list[tuple[str, str]]:
    """Roles and texts in the form that every template accepts: one system message, then turns that alternate."""
    turns = []
    system = _system_text(messages, options, tools)
    if system:
        turns.append(("system", system))
    conversation = [message for message in messages if message.role != "system"]
    for role, same_role in groupby(conversation, key=_template_role):
        texts = [_text(message, actions=bool(tools)) for message in same_role]
        turns.append((role, "\n\n".join(texts)))
    return turns


def _template_role(message: Message) -> str:
    return "assistant" if message.role == "assistant" else "user"


def _system_text(messages: Sequence[Message], options: ChatOptions, tools: Sequence[ToolSpec]) -> str:
    paragraphs = [options.instructions or ""]
    paragraphs += [message.text for message in messages if message.role == "system"]
    if tools:
        lines = ["Begin each reply with an action. Actions:"]
        lines += [f"- {tool.name}: {tool.description} Arguments: {_spaced(_parameters(tool))}" for tool in tools]
        lines.append(f"- {SAY} Talk to the user.")
        paragraphs.append("\n".join(lines))
    schema = _answer_schema(options)
    if schema:
        paragraphs.append(f"Answer with JSON that fits this schema: {_spaced(schema)}")
    return "\n\n".join(filter(None, paragraphs))


def _answer_schema(options: ChatOptions) -> dict[str, Any] | None:
    """The schema of a typed answer, or None if the answer is plain text."""
    output = output_format(options.response_format)
    if output is None:
        return None
    return output.schema or {"type": "object"}


def _text(message: Message, *, actions: bool = False) -> str:
    said = message.text
    if said and actions and message.role == "assistant":
        said = f"{ACTION}{SAY} {said}"
    lines = [said]
    for call in message.tool_calls:
        lines.append(f"{ACTION}{call.name} {_spaced(call.arguments)}")
    for result in message.tool_results:
        label = "Tool error" if result.is_error else "Tool result"
        lines.append(f"{label}: {result.content}")
    return "\n".join(filter(None, lines))


def _parameters(tool: ToolSpec) -> dict[str, Any]:
    """Only a tool's fields. Each token of a prompt costs time, and the grammar enforces the rest of the schema."""
    parameters = dict(tool.schema.get("properties", {}))
    if "$defs" in tool.schema:
        parameters["$defs"] = tool.schema["$defs"]
    return parameters


def _spaced(value: object) -> str:
    """JSON on one line, with a space after each comma and colon."""
    return json.format(json.encode(value), indent=0).decode()


def grammar(options: ChatOptions, tools: Sequence[ToolSpec], *, actions: bool) -> str | None:
    """What the model may write, in llguidance's Lark syntax. None if it may write anything."""
    schema = _answer_schema(options)
    answer = _json_rule(schema) if schema else _ANY_TEXT
    if not actions:
        return f"start: {answer}" if schema else None
    choices = [f'"{ACTION}" {_spaced(f"{tool.name} ")} {_json_rule(tool.schema)}' for tool in tools]
    if not tools or options.tool_choice in (None, "auto"):
        choices.append(f'"{ACTION}" "{SAY} " {answer}')
    return f"start: {' | '.join(choices)}"


def _json_rule(schema: dict[str, Any]) -> str:
    # An open object would let the model invent keys until it runs out of tokens.
    return f"%json {_spaced({**_closed(schema), 'x-guidance': _GUIDANCE})}"


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key, value in schema.items():
        if key not in ("const", "enum"):  # those hold values, not schemas
            closed[key] = _closed(value)
    if closed.get("type") == "object" and closed.get("properties"):
        return {"additionalProperties": False, **closed}
    return closed


class ActionReader:
    """Reads a reply that begins with an action, as it arrives."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply
        self._head = ""  # what has arrived while the action's name is not yet whole
        self._write: Callable[[str], None] | None = None

    def read(self, piece: str) -> None:
        if self._write is not None:
            self._write(piece)
            return
        self._head += piece
        name, space, rest = self._head[len(ACTION) :].partition(" ")
        if not space:
            return
        if name == SAY:
            self._write = self._reply.text
        else:
            self._write = partial(self._reply.arguments, self._reply.call(name))
        self._write(rest)
