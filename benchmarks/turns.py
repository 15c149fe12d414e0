"""What a turn costs under `Window` as its thread grows: CPU on SQLite, through AG-UI and from code.

Every earlier turn is a real run. The window is already full at turn 100, so the model is sent as much in each case.
Its cut moves in steps, so a sample is the mean of many turns in a row. The medians of interleaved rounds are printed.
Exits 1 if a turn costs over --most times turn 100.
"""

import argparse
import asyncio
import cProfile
import gc
import pstats
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import features_inputs as inputs
from common import argument_parser, shuffled
from features_hosted import NEW_ID, Exchange, agui, new_id, start
from features_inputs import MB
from features_jobs import Job, Model

from roundel import Agent, Media, as_agent
from roundel.hosting import Caller, Host
from roundel.middleware import Window

WINDOW = 8000
BASE = 100
IN_A_ROW = 50
OWNER = Caller(user="ada", tenant="tenant0")


class Chat(Job):
    """About 200 bytes each way. It notes what its model was last sent."""

    def __init__(self) -> None:
        super().__init__(prompt=inputs.text(200), words=[" whatever."] * 20)
        self.sent = []

    def agent(self) -> Agent:
        async def note(request, emit, call_next):
            self.sent = request.messages
            return await call_next(request, emit)

        return as_agent(Model(self).use(Window(WINDOW), note), name="support")

    def has_image(self) -> bool:
        return any(isinstance(part, Media) for message in self.sent for part in message.parts)


class Conversation:
    """One thread, in a store of its own."""

    def __init__(self, host: Host, chat: Chat) -> None:
        self.host = host
        self.chat = chat
        self.id = new_id()
        self._turn = agui(chat, self.id)

    @classmethod
    async def of(cls, turns: int, stack: AsyncExitStack) -> "Conversation":
        chat = Chat()
        conversation = cls(await start(chat, stack), chat)
        for _ in range(turns):
            await conversation.from_code()
        assert 2 < len(chat.sent) < 2 * (BASE - 1) - 1, "the window is not full"
        return conversation

    async def through_agui(self) -> None:
        await self._turn.send(self.host)

    async def from_code(self) -> None:
        reply = await self.host.thread("support", self.id, owner=OWNER).run(self.chat.prompt)
        self.chat.check(reply.text)

    async def add_images(self, count: int) -> list[float]:
        """Send them, and talk on until they have left the window. Returns the CPU ms of each of those later turns."""
        for number in range(count):
            message = inputs.with_picture(5 * MB + number) | {"id": NEW_ID}  # equal ones would be stored once
            body = {"threadId": self.id, "runId": NEW_ID, "messages": [message]}
            await Exchange.post("/agui", body, b"RUN_FINISHED").send(self.host)
        assert self.chat.has_image()
        costs = []
        while self.chat.has_image():
            costs.append(await cost(self, Conversation.through_agui, 1))
        return costs


Way = Callable[[Conversation], Awaitable[None]]
WAYS: dict[str, Way] = {"AG-UI": Conversation.through_agui, "code": Conversation.from_code}


async def cost(conversation: Conversation, way: Way, turns: int) -> float:
    """CPU ms for a turn, SQLite's thread included."""
    began = time.process_time()
    for _ in range(turns):
        await way(conversation)
    return (time.process_time() - began) * 1000 / turns


async def measure(options: argparse.Namespace, stack: AsyncExitStack) -> list[float]:
    """Print the table, and return its ratios."""
    pictured = await Conversation.of(BASE - 1, stack)
    meanwhile = await pictured.add_images(options.images)
    long = await Conversation.of(options.turns - 1, stack)
    base = f"turn {BASE}"
    grown = {f"turn {options.turns:,}": long, f"after {options.images} images of 5 MB": pictured}
    samples = defaultdict(list)
    for _ in range(options.rounds):
        for name, way in WAYS.items():
            cases = {base: await Conversation.of(BASE - 1, stack), **grown}
            for case in shuffled(cases):
                gc.collect()
                samples[case, name].append(await cost(cases[case], way, IN_A_ROW))
    costs = {key: statistics.median(values) for key, values in samples.items()}
    ratios = {(case, name): each / costs[base, name] for (case, name), each in costs.items()}
    print(f"{'CPU ms per turn':26}", *(f"{name:>14}" for name in WAYS))
    for case in (base, *grown):
        print(f"{case:26}", *(f"{costs[case, name]:6.2f} ({ratios[case, name]:.2f}x)" for name in WAYS))
    print(f"The images stayed in the window for {len(meanwhile)} more turns, of {statistics.mean(meanwhile):.0f} ms.")
    if options.profile:
        for case, conversation in grown.items():
            await print_profile(case, conversation)
    return list(ratios.values())


async def print_profile(case: str, conversation: Conversation) -> None:
    with cProfile.Profile(time.thread_time) as profile:
        for way in WAYS.values():
            await cost(conversation, way, IN_A_ROW)
    print(f"\n{case}, on the event loop's thread:")
    pstats.Stats(profile).sort_stats("tottime").print_stats(15)


async def run(options: argparse.Namespace) -> list[float]:
    async with AsyncExitStack() as stack:
        return await measure(options, stack)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=int, default=20_000)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="also print where the time went")
    parser.add_argument("--most", type=float, default=1.5)
    options = parser.parse_args()
    if options.turns <= BASE or options.images < 1 or options.rounds < 1:
        parser.error(f"--turns must be over {BASE}, and --images and --rounds at least 1")
    if max(asyncio.run(run(options))) > options.most:
        raise SystemExit(f"Over {options.most:g}x.")


if __name__ == "__main__":
    main()
