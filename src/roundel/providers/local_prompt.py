"""How the embedded model is told about tools, and how its calls are read.

Many chat templates drop tools, so none is relied on: tools, calls and results travel as plain text, and a grammar
lets the model write only calls that name a real tool and fit its schema.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import json

from roundel.chat.builder import Draft, ReplyBuilder
from roundel.chat.messages import Message
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import output_format
from roundel.errors import UsageError

CALL = "<call>"
# Free whitespace lets a small model pad for ever. Keywords that the engine lacks are left to our own validation.
_GUIDANCE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


def usable_tools(tools: Sequence[ToolSpec], choice: str | None) -> Sequence[ToolSpec]:
    """The tools that `tool_choice` lets the model call."""
    if choice in (None, "auto", "required"):
        return tools
    named = [tool for tool in tools if tool.name == choice]
    if choice != "none" and not named:
        raise UsageError(f"tool_choice names {choice!r}, which is not among the tools.")
    return () if choice == "none" else named


def transcript(messages: Sequence[Message], options: ChatOptions, tools: Sequence[ToolSpec]) -> list[tuple[str, str]]:
    """Roles and texts in the form that every template accepts: one system message, then turns that alternate."""
    system = [options.instructions or "", *(message.text for message in messages if message.role == "system")]
    if tools:
        listed = "\n".join(f"- {t.name}: {t.description} Arguments: {_spaced(_parameters(t))}" for t in tools)
        system.append(f"To use a tool, write {CALL}, its name, and its arguments as JSON. Tools:\n{listed}")
    if output := output_format(options.response_format):
        system.append(f"Answer with JSON that fits this schema: {_spaced(output.schema or {'type': 'object'})}")
    turns = [("system", ["\n\n".join(filter(None, system))])] if any(system) else []
    for message in messages:
        if message.role != "system":
            role = "assistant" if message.role == "assistant" else "user"
            if not turns or turns[-1][0] != role:
                turns.append((role, []))
            turns[-1][1].append(_text(message))
    return [(role, "\n\n".join(texts)) for role, texts in turns]


def _text(message: Message) -> str:
    lines = [message.text, *(f"{CALL}{call.name} {_spaced(call.arguments)}" for call in message.tool_calls)]
    lines += [f"{'Tool error' if r.is_error else 'Tool result'}: {r.content}" for r in message.tool_results]
    return "\n".join(filter(None, lines))


def _parameters(tool: ToolSpec) -> dict[str, Any]:
    """Each token of a prompt costs time, and the grammar already enforces the rest of the schema."""
    return {**tool.schema.get("properties", {}), **{key: tool.schema[key] for key in ["$defs"] if key in tool.schema}}


def _spaced(value: object) -> str:
    return json.format(json.encode(value), indent=0).decode()


def grammar(options: ChatOptions, tools: Sequence[ToolSpec]) -> str | None:
    """What the model may write, in llguidance's Lark syntax. None if it may write anything."""
    output = output_format(options.response_format)
    answer = _json_rule(output.schema or {"type": "object"}) if output else None
    if not tools:
        return answer and f"start: {answer}"
    calls = " | ".join(f"{_spaced(f'{tool.name} ')} {_json_rule(tool.schema)}" for tool in tools)
    if options.tool_choice not in (None, "auto"):
        start = f'"{CALL}" call'
    elif answer:
        start = f'"{CALL}" call | {answer}'
    else:
        start = f'TEXT | lead call\nlead[lazy]: TEXT "{CALL}"\nTEXT: /(.|\\n)*/'
    return f"start: {start}\ncall: {calls}"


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


class ReplyReader:
    """Splits the model's text, as it arrives, into the answer and the call that may end it."""

    def __init__(self, reply: ReplyBuilder, *, calls: bool, typed: bool) -> None:
        self._reply, self._may_call, self._typed = reply, calls, typed
        self._held = ""
        self._call: Draft | None = None

    def read(self, piece: str) -> None:
        if self._call:
            return self._reply.arguments(self._call, piece)
        self._held += piece
        if self._typed and not CALL.startswith(self._held[: len(CALL)]):
            self._may_call = False  # inside a JSON answer, the marker is only text
        self._release(_start_of_call(self._held) if self._may_call else len(self._held))
        name, named, arguments = self._held.removeprefix(CALL).partition(" ")
        if named:
            self._call, self._held = self._reply.call(name), ""
            self._reply.arguments(self._call, arguments)

    def close(self) -> None:
        """Release text that only looked like the start of a call."""
        if not self._held.startswith(CALL):
            self._release(len(self._held))

    def _release(self, count: int) -> None:
        self._reply.text(self._held[:count])
        self._held = self._held[count:]


def _start_of_call(text: str) -> int:
    """Where the marker begins, or may yet turn out to."""
    if (start := text.find(CALL)) >= 0:
        return start
    start = text.rfind(CALL[0])
    return start if start >= 0 and CALL.startswith(text[start:]) else len(text)
