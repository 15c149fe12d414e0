"""How the embedded model is told about tools, and how its calls are read.

Many chat templates drop tools, so none is relied on: tools, calls and results travel as plain text, and a grammar
lets the model write only calls that name a real tool and fit its schema.

With tools, each reply begins by naming its action, also when that is only to speak. Left to choose between a call and
plain prose, a small model slides into prose and makes up what the tool would have told it.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
    if choice in (None, "auto") and _is_looping(messages):
        return ()
    if choice in (None, "auto", "required"):
        return tools
    named = [tool for tool in tools if tool.name == choice]
    if choice != "none" and not named:
        raise UsageError(f"tool_choice names {choice!r}, which is not among the tools.")
    return () if choice == "none" else named


def _is_looping(messages: Sequence[Message]) -> bool:
    """A small model that has made one call twice, with one result, goes on doing so until it is made to answer."""
    last = messages[-4:]
    if [message.role for message in last] != ["assistant", "tool"] * 2:
        return False
    return [*map(_text, last[:2])] == [*map(_text, last[2:])]


def transcript(messages: Sequence[Message], options: ChatOptions, tools: Sequence[ToolSpec]) -> list[tuple[str, str]]:
    """Roles and texts in the form that every template accepts: one system message, then turns that alternate."""
    system = [options.instructions or "", *(message.text for message in messages if message.role == "system")]
    if tools:
        listed = "\n".join(f"- {t.name}: {t.description} Arguments: {_spaced(_parameters(t))}" for t in tools)
        system.append(f"Begin each reply with an action. Actions:\n{listed}\n- {SAY} Talk to the user.")
    if output := output_format(options.response_format):
        system.append(f"Answer with JSON that fits this schema: {_spaced(output.schema or {'type': 'object'})}")
    turns = [("system", ["\n\n".join(filter(None, system))])] if any(system) else []
    for message in messages:
        if message.role != "system":
            role = "assistant" if message.role == "assistant" else "user"
            if not turns or turns[-1][0] != role:
                turns.append((role, []))
            turns[-1][1].append(_text(message, actions=bool(tools)))
    return [(role, "\n\n".join(texts)) for role, texts in turns]


def _text(message: Message, *, actions: bool = False) -> str:
    said = f"{ACTION}{SAY} {message.text}" if actions and message.role == "assistant" and message.text else message.text
    lines = [said, *(f"{ACTION}{call.name} {_spaced(call.arguments)}" for call in message.tool_calls)]
    lines += [f"{'Tool error' if r.is_error else 'Tool result'}: {r.content}" for r in message.tool_results]
    return "\n".join(filter(None, lines))


def _parameters(tool: ToolSpec) -> dict[str, Any]:
    """Each token of a prompt costs time, and the grammar already enforces the rest of the schema."""
    return {**tool.schema.get("properties", {}), **{key: tool.schema[key] for key in ["$defs"] if key in tool.schema}}


def _spaced(value: object) -> str:
    return json.format(json.encode(value), indent=0).decode()


def grammar(options: ChatOptions, tools: Sequence[ToolSpec], *, actions: bool) -> str | None:
    """What the model may write, in llguidance's Lark syntax. None if it may write anything."""
    output = output_format(options.response_format)
    typed = _json_rule(output.schema or {"type": "object"}) if output else None
    if not actions:
        return typed and f"start: {typed}"
    choices = [f'"{ACTION}" {_spaced(f"{tool.name} ")} {_json_rule(tool.schema)}' for tool in tools]
    if not tools or options.tool_choice in (None, "auto"):
        choices.append(f'"{ACTION}" "{SAY} " {typed or _ANY_TEXT}')
    return f"start: {' | '.join(choices)}"


def _json_rule(schema: dict[str, Any]) -> str:
    # An open object would let the model invent keys until it runs out of tokens.
    return f"%json {_spaced({**_closed(schema), 'x-guidance': _GUIDANCE})}"


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: each if key in ("const", "enum") else _closed(each) for key, each in schema.items()}
    return (
        {"additionalProperties": False, **inner} if inner.get("type") == "object" and inner.get("properties") else inner
    )


class ActionReader:
    """Reads a reply that begins with an action, as it arrives."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply, self._head = reply, ""
        self._write: Callable[[str], None] | None = None

    def read(self, piece: str) -> None:
        if self._write is None:
            self._head += piece
            name, named, piece = self._head[len(ACTION) :].partition(" ")
            if not named:
                return
            reply = self._reply
            self._write = reply.text if name == SAY else partial(reply.arguments, reply.call(name))
        self._write(piece)
