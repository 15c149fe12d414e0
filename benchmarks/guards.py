"""What `Redact` adds to a hosted run's CPU, and how its time grows on hostile text. Linux.

Two uvicorn workers serve a scoped agent over AG-UI, one of them with every kind of value redacted. Both are loaded at
the same time, so that a busy machine slows them alike, and they swap roles in each round. The medians are printed.
"""

import asyncio
import os
import random
import statistics
import string
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

from common import argument_parser
from drive import WORKLOADS, measure
from endpoints import lookup
from servers import Server, start_app, start_model

from roundel import Agent, ChatClient, ReplyBuilder, as_agent
from roundel.hosting import ApiKeys, Caller, Host
from roundel.middleware import Redact
from roundel.providers import OpenAIChat

TEXTS = {
    "prose": "Your order 1001 has shipped, and should arrive within three days. ",
    "digits": "1",
    "groups of four": "4111 ",
    "cards": "4111 1111 1111 1111, ",
    "phone starts": "call +1 0",
    "IBAN starts": "DE89 ",
    "address starts": "a.",
    "at signs": "a@a.",
    "one long key": "sk-",
    "token starts": "eyJaaaaaaaa.",
    "key headers": "-----BEGIN PRIVATE KEY-----",
}


def app() -> Host:
    client = OpenAIChat("gpt-4o-mini", base_url=os.environ["MODEL_URL"], api_key="unused")
    host = Host(auth=ApiKeys({"bench": Caller(user="ada", tenant="acme")}), store=os.environ["STORE_URL"])

    @host.agent("plain", lifetime="scoped")
    def plain(caller: Caller) -> Agent:
        return as_agent(client, name="plain", instructions=f"You help {caller.tenant}.", tools=[lookup])

    @host.agent("guard", lifetime="scoped")
    def guard(caller: Caller) -> Agent:
        return as_agent(client, name="guard", instructions=f"You help {caller.tenant}.", tools=[lookup]).use(Redact())

    host.map_agui("/plain", "plain")
    host.map_agui("/guard", "guard")
    return host


class Round(NamedTuple):
    """CPU ms per run."""

    plain: float
    redacted: float


async def measure_round(servers: list[Server], workload: str, seconds: float) -> Round:
    plain_costs = []
    redacted_costs = []
    for one, other in (servers, reversed(servers)):
        plain, redacted = await asyncio.gather(
            measure(one, "/plain", WORKLOADS[workload], seconds),
            measure(other, "/guard", WORKLOADS[workload], seconds),
        )
        plain_costs.append(plain.cpu_ms)
        redacted_costs.append(redacted.cpu_ms)
    return Round(statistics.mean(plain_costs), statistics.mean(redacted_costs))


def print_hosted_costs(workloads: list[str], round_count: int, seconds: float) -> dict[str, float]:
    """Returns, for each workload, how many times as much a run costs with `Redact`."""
    ratios = {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model_url = start_model(stack)
        servers = [
            start_app(stack, "guards:app", {"MODEL_URL": model_url, "STORE_URL": f"sqlite:///{folder}/{number}.db"})
            for number in range(2)
        ]
        asyncio.run(measure_round(servers, "tools", seconds))  # warm up
        for name in workloads:
            rounds = [asyncio.run(measure_round(servers, name, seconds)) for _ in range(round_count)]
            plain = statistics.median(each.plain for each in rounds)
            redacted = statistics.median(each.redacted for each in rounds)
            ratios[name] = statistics.median(each.redacted / each.plain for each in rounds)
            print(f"{name}: {plain:.2f} ms of CPU a run, and {redacted:.2f} with Redact ({ratios[name]:.2f}x)")
    return ratios


class Echo(ChatClient):
    """Streams its text four characters at a time."""

    def __init__(self, text: str) -> None:
        self.text = text

    async def respond(self, request, emit):
        builder = ReplyBuilder(request, emit)
        for start in range(0, len(self.text), 4):
            builder.text(self.text[start : start + 4])
        return builder.finish()


async def microseconds_a_character(unit: str, size: int, *, streamed: bool) -> float:
    # A text that was seen before is not read again. Digits in the mark would now and then set a rule searching.
    mark = "".join(random.choices(string.ascii_lowercase, k=8))
    text = f"{mark}. " + unit * (size // len(unit))
    question, answer = ("Go", text) if streamed else (text, "OK")
    client = Echo(answer).use(Redact())
    began = time.process_time()
    async with client.stream(question) as stream:
        await stream.response()
    return (time.process_time() - began) * 1e6 / len(text)


def print_growth(size: int) -> float:
    """Returns by how much a character's cost grew at worst, in a text ten times as long."""
    headings = [f"{how} {length:,}" for how in ("whole", "streamed") for length in (size, 10 * size)]
    print(f"{'µs a character':16}", *(f"{heading:>16}" for heading in headings))
    worst = 0.0
    for name, unit in TEXTS.items():
        costs = []
        for streamed in (False, True):
            small = asyncio.run(microseconds_a_character(unit, size, streamed=streamed))
            large = asyncio.run(microseconds_a_character(unit, 10 * size, streamed=streamed))
            costs += [small, large]
            worst = max(worst, large / small)
        print(f"{name:16}", *(f"{cost:16.2f}" for cost in costs))
    return worst


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["paced", "short", "history"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    # Over 100,000 characters, every rule searches, on a thread. That is a step in cost, and no growth.
    parser.add_argument("--size", type=int, default=5_000, help="of the hostile texts, or 0 for none")
    parser.add_argument("--most", type=float, default=1.1, help="exit 1 above this multiple of a paced run's cost")
    args = parser.parse_args()
    Redact()  # compiles its patterns
    misses = []
    if args.size and print_growth(args.size) > 3:
        misses.append("Redact's time grows faster than its text.")
    if args.workloads:
        ratios = print_hosted_costs(args.workloads, args.rounds, args.seconds)
        if ratios.get("paced", 0) > args.most:
            misses.append(f"Redact makes a paced run cost over {args.most}x as much.")
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
