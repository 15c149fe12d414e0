"""Evaluates the demo desk on model-labelled cases, with a judge agent behind a cache.

Run `python examples/evaluate_desk.py` twice: for answers that it has graded, the judge is not called again.
The embedded model needs no key, but it is a poor judge. Name a better one with `--judge openai:gpt-6-luna`.
"""

import argparse
import asyncio
from pathlib import Path

from _serving import serving

from roundel import ChatClient, as_agent, as_chat_client
from roundel.cli.demo.desk import create_desk
from roundel.cli.demo.examples import desk_client
from roundel.evaluation import Correctness, Groundedness, Report, ToolCalls, evaluate
from roundel.middleware import Cache
from roundel.providers import client_for
from roundel.remote import AGUIAgent

CASES = Path(__file__).with_name("desk_cases.yaml")
INSTRUCTIONS = "You review a shop's support desk. A wrong order number, price or status is a serious fault."


async def evaluate_desk(desk_model: ChatClient, judge_model: ChatClient, folder: Path) -> Report:
    cache = Cache(folder / "judge.db", ttl=30 * 24 * 3600)
    judge = as_chat_client(as_agent(judge_model, name="judge", instructions=INSTRUCTIONS)).use(cache)

    async with serving(create_desk(desk_model)) as url:
        desk = AGUIAgent(f"{url}/support", headers={"Authorization": "Bearer acme-key"}, name="Support desk")
        # Refunds are refused, so that no case changes the orders that the others ask about.
        report = await evaluate(desk, CASES, [ToolCalls(), Correctness(judge), Groundedness(judge)], approve=False)
        await desk.aclose()

    saved = folder / "report.json"
    earlier = Report.load(saved) if saved.exists() else None
    report.save(saved)
    report.save(folder / "report.html", baseline=earlier)
    print(report.table(earlier))
    print(f"\nJudge calls: {cache.misses + cache.bypassed}. From the cache: {cache.hits}. See {folder / 'report.html'}")
    return report


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local", help="the desk's model, such as openai:NAME or ollama:NAME")
    parser.add_argument("--judge", default="local", help="the judge's model")
    parser.add_argument("--folder", type=Path, default=Path("desk-evaluation"), help="for the cache and the reports")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    async with desk_client(given.model) as desk_model, client_for(given.judge) as judge_model:
        await evaluate_desk(desk_model, judge_model, given.folder)


if __name__ == "__main__":
    asyncio.run(main())
