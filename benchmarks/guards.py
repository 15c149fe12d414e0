"""What `Redact` adds to a hosted run's CPU, and how its time grows on hostile text. Linux.

    python benchmarks/guards.py [--workloads paced] [--rounds 5] [--most 1.1]

Two uvicorn workers serve a scoped agent over AG-UI, one of them with every kind of value redacted. Both are loaded at
the same time, so that a busy machine slows them alike, and they swap roles in each round. The medians are printed.
"""

import argparse
import asyncio
import os
import random
import statistics
import string
import sys
import tempfile
import time
from contextlib import ExitStack

from drive import WORKLOADS, measure, start_server
from endpoints import UVICORN, lookup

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


def hosted_costs(workloads: list[str], rounds: int, seconds: float) -> dict[str, list[list[float]]]:
    """For each workload and round, the CPU ms per run without and with `Redact`."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        _, model_port = start_server(stack, [sys.executable, "model_server.py"], {})
        servers = []
        for number in range(2):
            env = {"MODEL_URL": f"http://127.0.0.1:{model_port}/v1", "STORE_URL": f"sqlite:///{scratch}/{number}.db"}
            servers.append(start_server(stack, [sys.executable, *UVICORN, "guards:app"], env))

        async def cost(server: tuple[int, int], path: str, workload: str) -> float:
            pid, port = server
            result = await measure(f"http://127.0.0.1:{port}{path}", pid, WORKLOADS[workload], seconds, 20_000)
            if "error" in result:
                raise SystemExit(f"{workload} failed: {result['error']}")
            return result["cpu_ms"]

        async def one_round(workload: str) -> list[float]:
            halves = [
                await asyncio.gather(cost(one, "/plain", workload), cost(other, "/guard", workload))
                for one, other in (servers, servers[::-1])
            ]
            return [statistics.mean(costs) for costs in zip(*halves, strict=True)]

        asyncio.run(one_round("tools"))  # warm up
        return {workload: [asyncio.run(one_round(workload)) for _ in range(rounds)] for workload in workloads}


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
    client = Echo(text if streamed else "OK").use(Redact())
    began = time.process_time()
    async with client.stream("Go" if streamed else text) as stream:
        await stream.response()
    return (time.process_time() - began) * 1e6 / len(text)


def print_growth(size: int) -> float:
    """Returns by how much a character's cost grew at worst, in a text ten times as long."""
    print(
        f"{'µs a character':16}",
        *(f"{f'{how} {each:,}':>16}" for how in ("whole", "streamed") for each in (size, 10 * size)),
    )
    worst = 0.0
    for name, unit in TEXTS.items():
        costs = []
        for streamed in (False, True):
            small, large = (
                asyncio.run(microseconds_a_character(unit, n, streamed=streamed)) for n in (size, 10 * size)
            )
            costs += [small, large]
            worst = max(worst, large / small)
        print(f"{name:16}", *(f"{cost:16.2f}" for cost in costs))
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["paced", "short", "history"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    # Over 100,000 characters, every rule searches, on a thread. That is a step in cost, and no growth.
    parser.add_argument("--size", type=int, default=5_000, help="of the hostile texts, or 0 for none")
    parser.add_argument("--most", type=float, default=1.1, help="exit 1 above this multiple of a paced run's cost")
    args = parser.parse_args()
    Redact()  # compiles its patterns
    growth = print_growth(args.size) if args.size else 1
    ratios = {}
    for name, rounds in (hosted_costs(args.workloads, args.rounds, args.seconds) if args.workloads else {}).items():
        plain, redacted = map(statistics.median, zip(*rounds, strict=True))
        ratios[name] = statistics.median(with_it / without for without, with_it in rounds)
        print(f"{name}: {plain:.2f} ms of CPU a run, and {redacted:.2f} with Redact ({ratios[name]:.2f}x)")
    if ratios.get("paced", 0) > args.most:
        raise SystemExit(f"Redact makes a paced run cost over {args.most}x as much.")
    if growth > 3:
        raise SystemExit("Redact's time grows faster than its text.")


if __name__ == "__main__":
    main()
