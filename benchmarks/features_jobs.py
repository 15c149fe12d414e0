"""The jobs that every interface is given, and the model that answers them."""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import features_inputs as inputs
from common import Json
from features_inputs import FOREIGN, MB

from roundel import ChatClient, ChatOptions, Media, Message, ReplyBuilder, Text, ToolContext, ToolSpec, as_agent
from roundel.agents.agent import Agent

Action = Callable[[], Awaitable[object]]
"""Does a job once, and checks the answer."""


@dataclass
class Job:
    """One turn, which the model answers with `words`.

    The request brings `prior` earlier messages, so many `tools`, and a `picture` of so many bytes. With a `result` or
    a `state`, the model first calls a tool, which returns the one or changes the other.
    """

    prompt: str = "Where is my order?"
    words: list[str] = field(default_factory=lambda: [f" t{n}" for n in range(20)])
    prior: int = 0
    tools: int = 0
    picture: int = 0
    result: str = ""
    state: list[Json] | None = None

    def messages(self) -> list[Message]:
        earlier = [Message(each["role"], each["content"]) for each in inputs.transcript(self.prior)[:-1]]
        content = [Text(self.prompt), Media("image", "image/png", self.base64())] if self.picture else self.prompt
        return [*earlier, Message("user", content)]

    def base64(self) -> str:
        return base64.b64encode(inputs.picture(self.picture)).decode()

    def options(self) -> ChatOptions:
        return ChatOptions(tools=[ToolSpec(**each) for each in inputs.tools(self.tools)])

    def agent(self) -> Agent:
        async def fetch(ctx: ToolContext) -> str:
            """Fetch the order."""
            if self.state:
                ctx.state["rows"][0]["id"] += 1
            return self.result or "Done."

        return as_agent(Model(self), name="support", instructions="You help customers.", tools=[fetch])

    def check(self, text: str) -> None:
        if text != "".join(self.words):
            raise SystemExit(f"The answer was {text[:200]!r}.")


class Model(ChatClient):
    """Answers at once, and only if the whole job has reached it."""

    def __init__(self, job: Job) -> None:
        self.job = job

    async def respond(self, request, emit):
        job = self.job
        reply = ReplyBuilder(request, emit, "bench")
        last = request.messages[-1]
        assert len(request.messages) > job.prior
        assert len(request.options.tools) >= job.tools
        assert not job.picture or any(type(part) is Media for part in last.parts)
        if (job.result or job.state) and last.role != "tool":
            reply.arguments(reply.call("fetch", None), "{}")
        else:
            assert not any(result.is_error for result in last.tool_results)
            for word in job.words:
                reply.text(word)
        return reply.finish()


# A job at 1 or 10 times its size. A 50 MB attachment is past the host's limit, and so are 2,000 tools.
JOBS: dict[str, Callable[[int], Job]] = {
    "20 words": lambda times: Job(words=[f" t{n}" for n in range(20 * times)]),
    "2,000 words": lambda times: Job(words=[f" t{n}" for n in range(2000 * times)]),
    "100 kB non-ASCII": lambda times: Job(inputs.text(100_000 * times, FOREIGN), FOREIGN.split() * 20 * times),
    "1,000 messages": lambda times: Job(prior=1000 * times),
    "50 tools": lambda times: Job(tools=50 * times),
    "200 tools": lambda times: Job(tools=200 * times),
    "2 MB attachment": lambda times: Job(picture=2 * MB * times),
    "5 MB attachment": lambda times: Job(picture=5 * MB * times),
    "1 MB tool result": lambda times: Job(result=inputs.text(MB * times)),
    "1 MB state": lambda times: Job(state=inputs.rows(MB * times)),
}
