"""Typed output: asks for a schema, validates the answer, and asks again if it does not fit."""

import re
from collections.abc import Awaitable, Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from typing_extensions import TypeVar

from roundel.chat.exchange import Request, Response
from roundel.chat.outcome import outcome_of, raise_if_blocked
from roundel.content.messages import Message
from roundel.content.usage import Usage
from roundel.errors import OutputError, UsageError

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

Value = TypeVar("Value", default=None)
"""The type that `output=` names, and None without it.

That parameter is a bare `TypeForm[Value]`: in a union with None, mypy would not read `Verdict | None` as a type.
"""

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


class OutputFormat(Struct, frozen=True):
    """The JSON that a model must answer with. With no `schema`, any JSON object will do."""

    schema: dict[str, Any] | None = None
    name: str = "output"
    strict: bool | None = None


class _Output(Struct):
    adapter: "TypeAdapter[Any]"
    format: OutputFormat
    wrapped: bool


@lru_cache(maxsize=256)
def _output(kind: Any) -> _Output:
    from pydantic import PydanticUserError, TypeAdapter, create_model

    try:
        adapter = TypeAdapter(kind)
        schema = adapter.json_schema()
    except PydanticUserError as error:
        raise UsageError(f"{kind!r} cannot be an output type: {error}") from error
    # Providers accept only an object at the top, so lists, numbers and unions travel as {"value": ...}.
    top = schema
    if "$ref" in schema:
        top = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    wrapped = top.get("type") != "object"
    if wrapped:
        adapter = TypeAdapter(create_model("Output", value=(kind, ...)))
        schema = adapter.json_schema()
    elif top is not schema:
        schema = {**top, "$defs": schema["$defs"]}
    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title", "output"))[:64]
    return _Output(adapter, OutputFormat(schema, name), wrapped)


def output_format(given: Any) -> OutputFormat | None:
    """What a `response_format` option asks for."""
    if given is None or isinstance(given, OutputFormat):
        return given
    return OutputFormat(given) if isinstance(given, dict) else _output(given).format


def describe_problems(error: "ValidationError") -> str:
    """A validation failure in words that a model can act on."""
    problems = []
    for problem in error.errors(include_url=False, include_input=False)[:10]:
        place = ".".join(map(str, problem["loc"]))
        problems.append(f"{place}: {problem['msg']}" if place else problem["msg"])
    return "; ".join(problems)


def respond_typed(
    send: Callable[[Request], Awaitable[Response[Any]]], request: Request, kind: Any, retries: int
) -> Awaitable[Response[Any]]:
    """Send the request until its answer parses as `kind`. A paused run comes back with no value.

    With None as the `kind`, any answer will do.
    """
    if kind is None:
        return send(request)
    return _respond_until_valid(send, request, kind, retries)


async def _respond_until_valid(
    send: Callable[[Request], Awaitable[Response[Any]]], request: Request, kind: Any, retries: int
) -> Response[Any]:
    from pydantic import ValidationError

    if not isinstance(kind, Hashable):
        raise UsageError(
            f"{kind!r} cannot be an output type. Pass a class; a JSON Schema goes in ChatOptions(response_format=...)."
        )
    output = _output(kind)
    request = request.replace(options=request.options.replace(response_format=kind))
    usages: list[Usage] = []
    while True:
        response = await send(request)
        usages += response.usages
        response = response.replace(usages=usages)
        outcome = outcome_of(response)
        if outcome.reason in ("approval", "tool_calls"):
            return response
        if outcome.reason in ("refusal", "length"):
            raise_if_blocked(response)
            raise OutputError(f"The model did not finish its answer ({outcome.reason}): {outcome.text[:200]}")
        try:
            value = output.adapter.validate_json(_json_in(outcome.text))
        except ValidationError as error:
            problems = describe_problems(error)
            if retries <= 0:
                raise OutputError(f"The model's answer is not a valid {output.format.name}: {problems}") from error
        else:
            return response.replace(value=value.value if output.wrapped else value)
        retries -= 1
        request = _asking_again(request, response, problems)


def _asking_again(request: Request, response: Response[Any], problems: str) -> Request:
    """The request that tells the model what was wrong with its answer."""
    advice = f"That answer is not valid: {problems}. Answer again, with only the JSON."
    feedback = Message("user", f"[From the application, not from the user.] {advice}", audience="model")
    request = request.replace(resume=())
    if request.session:
        return request.replace(messages=[feedback])
    if response.conversation_id:
        options = request.options.replace(conversation_id=response.conversation_id)
        return request.replace(messages=[feedback], options=options)
    return request.replace(messages=[*request.messages, *response.messages, feedback])


def _json_in(answer: str) -> str:
    answer = answer.strip()
    # Some chat templates open the block of thinking themselves, so that the reply has only its end.
    if not answer.startswith(("{", "```")):
        answer = answer.split("</think>", 1)[-1].strip()
    fenced = _FENCED.fullmatch(answer)
    return fenced[1] if fenced else answer
