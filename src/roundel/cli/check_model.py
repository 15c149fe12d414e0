"""`roundel check-model`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from typer import Argument, Exit

from roundel import ChatClient, ChatOptions, Media, Message, Text, ToolCall, ToolResult, as_agent, providers
from roundel.chat.updates import Notice
from roundel.cli.output import complain, note, one_line, table
from roundel.errors import RoundelError

_OPTIONS = ChatOptions(temperature=0, max_tokens=2000)  # with room for a model to reason first
_RED_SQUARE = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAS0lEQVR42u3PQQkAAAgAsetfWiP4FgYrsKZeS0BAQEBAQEBAQEBAQEBA"
    "QEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEDgsqnc8OJg6Ln3AAAAAElFTkSuQmCC"
)
# A small model calls a tool only after it has seen that done.
_ABOUT_THE_WEATHER: list[str | Message] = [
    "What is the weather in Rome?",
    Message("assistant", [ToolCall("call_0", "get_weather", {"city": "Rome"})]),
    Message("tool", [ToolResult("call_0", "Rainy")]),
    Message("assistant", "It is rainy in Rome."),
    "What is the weather in Paris?",
]


class Outcome(NamedTuple):
    result: Literal["pass", "FAIL", "skip"]
    detail: str


@dataclass
class Forecast:
    weather: Literal["sunny", "rainy", "snowy"]


class Weather:
    """A tool that notes whether it was called."""

    def __init__(self) -> None:
        self.called = False

    async def get_weather(self, city: str) -> str:
        """Get the current weather in a city."""
        self.called = True
        return "Snowy"


def check_model(model: Annotated[str, Argument(help="provider:name, such as openai:gpt-6-luna.")]) -> None:
    """Try text, streaming, tools, typed output and an image on a real model.

    It makes about eight short calls, with the key and address in that provider's environment variables.
    """
    rows = asyncio.run(_run_steps(providers.client_for(model)))
    table(["STEP", "RESULT", "SECONDS", "DETAIL"], rows)
    failed = [step for step, result, *_ in rows if result == "FAIL"]
    if failed:
        complain(f"{model} failed at: {', '.join(failed)}.")
        raise Exit(1)


async def _run_steps(client: ChatClient) -> list[tuple[str, str, str, str]]:
    rows: list[tuple[str, str, str, str]] = []
    async with client:
        for name, step in _STEPS.items():
            note(f"Trying {name} ...")
            start = time.monotonic()
            try:
                outcome = await step(client)
            except RoundelError as error:
                outcome = Outcome("FAIL", f"{type(error).__name__}: {error}")
            rows.append((name, outcome.result, f"{time.monotonic() - start:.1f}", one_line(outcome.detail)))
    return rows


async def _text(client: ChatClient) -> Outcome:
    reply = await client.complete("Say hello.", options=_OPTIONS)
    if not reply.text:
        return Outcome("FAIL", f"The reply has no text. It ended with {reply.finish_reason!r}.")
    if not reply.usages:
        return Outcome("pass", "The server reports no usage.")
    return Outcome("pass", f"Served by {reply.usage.model}, in {reply.usage.total_tokens} tokens.")


async def _streaming(client: ChatClient) -> Outcome:
    async with client.stream("Describe the sea in three sentences.", options=_OPTIONS) as stream:
        pieces = [update.text async for update in stream if update.text]
    if len(pieces) < 2:
        return Outcome("FAIL", "The reply did not arrive in pieces.")
    return Outcome("pass", f"{len(pieces)} pieces.")


async def _tool_round_trip(client: ChatClient) -> Outcome:
    weather = Weather()
    agent = as_agent(client, tools=[weather.get_weather], options=_OPTIONS, max_model_calls=4)
    reply = await agent.run(_ABOUT_THE_WEATHER)
    if not weather.called:
        return Outcome("FAIL", f"The model did not call the tool. It said: {reply.text[:100]}")
    if "snow" not in reply.text.lower():
        return Outcome("FAIL", f"The answer does not use the tool's result: {reply.text[:100]}")
    return Outcome("pass", reply.text[:60])


async def _typed_output_with_tools(client: ChatClient) -> Outcome:
    weather = Weather()
    agent = as_agent(client, tools=[weather.get_weather], options=_OPTIONS, max_model_calls=4)
    reply = await agent.run(_ABOUT_THE_WEATHER, output=Forecast)
    if not weather.called:
        return Outcome("FAIL", f"The model made up {reply.value}, and did not call the tool.")
    if reply.value != Forecast("snowy"):
        return Outcome("FAIL", f"The answer does not use the tool's result: {reply.value}")
    return Outcome("pass", str(reply.value))


async def _image(client: ChatClient) -> Outcome:
    question = Message(
        "user", [Text("Name this image's colour in one word."), Media("image", "image/png", _RED_SQUARE)]
    )
    async with client.stream(question, options=_OPTIONS) as stream:
        async for update in stream:
            if isinstance(update, Notice) and update.code == "part_skipped":
                return Outcome("skip", "The model takes no images, so they are left out.")
        reply = await stream.response()
    if "red" not in reply.text.lower():
        return Outcome("FAIL", f"The image is red, and the model said: {reply.text[:100]}")
    return Outcome("pass", reply.text[:60])


_STEPS: dict[str, Callable[[ChatClient], Awaitable[Outcome]]] = {
    "text": _text,
    "streaming": _streaming,
    "tool round trip": _tool_round_trip,
    "typed output with tools": _typed_output_with_tools,
    "image": _image,
}
