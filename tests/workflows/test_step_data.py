"""What goes into or comes out of a step is the same after a resume, or is refused at once."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr

from roundel import Session, as_agent, tool
from roundel.errors import UsageError
from roundel.testing import ScriptedClient
from roundel.workflows import StepError, Workflow

HERE = Path(__file__).parent
T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    done: bool = field(default=False, init=False)


@dataclass
class Box:
    side: float
    area: float = field(init=False)

    def __post_init__(self):
        self.area = self.side**2


class Pet(BaseModel):
    name: str
    cost: int = Field(0, exclude=True)
    _chip: int = PrivateAttr(0)

    @cached_property
    def shout(self):
        return self.name.upper()


class Dog(Pet):
    breed: str


class Puppy(Pet):
    pass


class Aliased(BaseModel):
    written: int = Field(0, serialization_alias="W")
    read: int = Field(0, validation_alias="R")


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    data: Any = None


class Page(BaseModel, Generic[T]):
    items: list[T]


class Shape(msgspec.Struct):
    sides: int


class Square(Shape):
    side: int


def changed(value, **fields):
    for name, each in fields.items():
        object.__setattr__(value, name, each)
    return value


def chipped():
    pet = Pet(name="Rex")
    pet._chip = 7
    return pet


def returning(kind, value):
    async def give():
        return value

    give.__annotations__["return"] = kind
    return give


async def before_and_after_a_pause(*step, **named):
    """What one step gives the first time, and on a resume."""
    got = []

    async def body(flow):
        got.append(await flow.step(*step, **named))
        await flow.confirm("Go on?")

    session = Session()
    [question] = (await Workflow(body).run("Go", session=session)).approvals
    await Workflow(body).run(session=Session.from_json(session.to_json()), resume=[question.approve()])
    return got


LOSSY = [
    (Pet, Pet(name="Rex", cost=5), r"\.cost would not come back"),
    (Pet, chipped(), r"\._chip would not come back"),
    (Pet, Dog(name="Rex", breed="pug"), "is a Dog, and would come back as a Pet"),
    (Pet | Puppy, Puppy(name="Rex"), "is a Puppy, and would come back as a Pet"),
    (Loose, Loose(data=date(2027, 1, 2)), r"\.data would not come back"),
]


@pytest.mark.parametrize("form", [lambda function: function, tool], ids=["function", "tool"])
@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        *LOSSY,
        (Job, changed(Job(), done=True), r"\.done would not come back"),
        (dict[str, list[Job]], {"a": [changed(Job(), done=True)]}, r"\.done would not come back"),
        (set[Job], {changed(Job(), done=True)}, "would not come back"),
    ],
)
async def test_a_result_that_would_change_is_refused(kind, value, words, form):
    with pytest.raises(StepError, match=words):
        await before_and_after_a_pause(form(returning(kind, value)))


@pytest.mark.parametrize(("kind", "value", "words"), [*LOSSY, (str, SecretStr("hunter2"), "holds a secret")])
async def test_an_argument_that_would_reach_a_tool_changed_is_refused(kind, value, words):
    async def take(given):
        pytest.fail("The tool ran.")

    take.__annotations__["given"] = kind
    with pytest.raises(StepError, match=words):
        await before_and_after_a_pause(tool(take), value)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Box, Box(3)),
        (Aliased, Aliased(written=1, R=2)),
        (Pet, changed(Pet(name="Rex"), shout="REX")),
        (Pet | Dog, Dog(name="Rex", breed="pug")),
        (Loose, Loose(data={"a": [1]}, more=2)),
        (Page[int], Page(items=[1])),
        (set[Job], {Job()}),
    ],
)
async def test_a_result_that_can_be_stored_comes_back_the_same(kind, value):
    assert await before_and_after_a_pause(returning(kind, value)) == [value, value]


async def test_a_struct_of_a_subclass_is_refused():
    with pytest.raises(StepError, match="is a Square, and would come back as a Shape"):
        await before_and_after_a_pause(returning(Shape, Square(4, 2)))


async def test_an_agents_typed_answer_keeps_its_aliased_fields():
    agent = as_agent(ScriptedClient('{"written": 1, "R": 2}'))
    assert await before_and_after_a_pause(agent, "Go", output=Aliased) == [Aliased(written=1, R=2)] * 2


async def test_a_step_works_on_a_copy_of_its_arguments():
    def extended(items: list[int]) -> list[int]:
        items.append(2)
        return items

    mine = [1]
    assert await before_and_after_a_pause(extended, mine) == [[1, 2], [1, 2]]
    assert mine == [1]


async def test_the_copy_goes_all_the_way_down_and_keeps_what_is_shared():
    def spoil(page: Page, loose: Loose, again: list) -> bool:
        page.items[0]["tags"].append("new")
        loose.more.append("new")
        return again is page.items[0]["tags"]

    page = Page(items=[{"tags": []}])
    loose = Loose(more=[])
    assert await before_and_after_a_pause(spoil, page, loose, page.items[0]["tags"]) == [True, True]
    assert page.items == [{"tags": []}]
    assert loose.more == []


async def test_a_step_whose_only_result_is_a_changed_argument_is_refused():
    with pytest.raises(StepError, match="changed an argument"):
        await before_and_after_a_pause(lambda items: items.append(2), [1])


@pytest.mark.parametrize("value", [{1: "a"}, {date(2027, 1, 2): Shape(3)}, {"a", None}])
async def test_an_argument_may_have_keys_and_members_of_any_plain_type(value):
    assert await before_and_after_a_pause(lambda given: given == value, value) == [True, True]


async def test_an_iterator_is_refused_and_not_used_up():
    numbers = (number for number in [1, 2])
    with pytest.raises(UsageError, match="pass a list"):
        await before_and_after_a_pause(lambda numbers: sum(numbers), numbers)
    assert list(numbers) == [1, 2]


def elsewhere(*arguments, seed, session=None):
    command = [sys.executable, HERE / "elsewhere.py", *arguments]
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    return subprocess.run(command, input=session, env=environment, text=True, stdout=subprocess.PIPE, check=True).stdout


def test_sets_and_new_messages_are_the_same_arguments_in_another_process():
    assert elsewhere("unordered", "resume", seed=2, session=elsewhere("unordered", seed=1)) == "6\n"


def test_a_checkpoint_of_the_first_release_resumes():
    saved = (HERE / "paused_by_0.1.0.json").read_text()
    assert elsewhere("ordinary", "resume", seed=2, session=saved) == "Draft hat 1\n"
