"""A workflow with steps of many kinds, for tests that pause it in one process and resume it in another.

`python elsewhere.py WORKFLOW` prints the paused session. With that on its input and `resume`, it prints the answer.
"""

import sys
from dataclasses import dataclass
from datetime import date

from pydantic import BaseModel, Field

from roundel import Message, Session, as_agent, tool
from roundel.testing import ScriptedClient
from roundel.workflows import workflow

WORDS = {"red", "green", "blue", "black", "white", "grey"}


class Item(BaseModel):
    name: str = Field(alias="Name")
    sizes: set[int] = {8, 1}


class Tagged(BaseModel):
    tags: set[str]
    groups: list[frozenset[str]]


@dataclass(frozen=True)
class Parcel:
    sent: date
    contents: tuple[object, ...]


def first_time_only():
    assert "resume" not in sys.argv, "A finished step ran again."


async def note(*args, **kwargs) -> Item:
    first_time_only()
    return Item(Name="hat")


@tool
async def label(tags: set[str], item: Item) -> int:
    first_time_only()
    return len(tags)


@workflow
async def ordinary(flow):
    draft = await flow.reply(as_agent(ScriptedClient(lambda _: first_time_only() or "Draft"), name="w"), flow.messages)
    item = await flow.step(note, "a", 1.5, None, b"x", [1, (2, 3)], {"b": 1, "a": {"c": 3}}, on=date(2027, 1, 2))
    await flow.step(note, WORDS, {("b", 1), ("a", 2)}, {8, 1}, {date(2027, 1, 2), date(2026, 12, 3)})
    await flow.step(note, item, Parcel(date(2027, 1, 2), (item, WORDS)))
    await flow.step(note, flow.messages, draft, Message("user", "Hi", id="mine"))
    count = await flow.step(label, ["red"], item)
    await flow.confirm("Go on?")
    return f"{draft.text} {item.name} {count}"


@workflow
async def unordered(flow):
    tagged = Tagged(tags=WORDS, groups=[frozenset(WORDS)])
    await flow.step(note, tagged, Parcel(date(2027, 1, 2), ({"in": tagged},)), {frozenset([each]) for each in WORDS})
    await flow.step(note, [*flow.messages, Message("user", "Made here")])
    count = await flow.step(label, WORDS, Item(Name="hat"))
    await flow.confirm("Go on?")
    return str(count)


if __name__ == "__main__":
    chosen = globals()[sys.argv[1]]
    if "resume" in sys.argv:
        session = Session.from_json(sys.stdin.read())
        print(chosen.run_sync(session=session, resume=[each.approve() for each in session.approvals]).text)
    else:
        session = Session()
        chosen.run_sync("Go", session=session)
        print(session.to_json())
