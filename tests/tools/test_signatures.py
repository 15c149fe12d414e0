"""Every way of writing a function gives the tool that its author meant."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, Optional, TypedDict, Unpack

import fastapi
import msgspec
import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg
from mcp.server.mcpserver import Context
from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema
from pydantic_ai import RunContext
from typing_extensions import Doc, TypeAliasType

from roundel import Injected, as_agent, tool
from roundel.errors import UsageError
from roundel.hosting import Caller
from roundel.testing import ScriptedClient, call
from tests.tools.calling import results, said

if TYPE_CHECKING:
    from sqlite3 import Connection, Row

    from roundel import ToolContext


def properties(function):
    return tool(function).spec.schema["properties"]


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def by_position_only(function):
    return functools.wraps(function)(lambda *args: function(*args))


def for_acme(function):
    @functools.wraps(function)
    def wrapper(n):
        return function("acme", n)

    return wrapper


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


def look(tenant: str, n: int):
    """Look it up.

    Args:
        tenant: Whose.
        n: Which one.
    """
    return f"{tenant} {n}"


def documented(function):
    function.__doc__ = "Look it up.\n\nArgs:\n    n: Which one."
    return function


@documented
def plain(n: int):
    return f"acme {n}"


@documented
def positional(n: int, /):
    return f"acme {n}"


class Base:
    @documented
    def inherited(self, n: int): ...


class Shop(Base):
    name = "acme"

    @documented
    async def __call__(self, n: int):
        return f"{self.name} {n}"

    def inherited(self, n: int):
        return f"{self.name} {n}"

    @tool
    @documented
    def other_name(this, n: int):
        return f"{this.name} {n}"

    @tool
    @documented
    def typed_self(self: "Shop", n: int):
        return f"{self.name} {n}"

    @passing_on
    @tool
    @documented
    def wrapped_outside(self, n: int):
        return f"{self.name} {n}"

    @tool
    @passing_on
    @documented
    def wrapped_inside(self, n: int):
        return f"{self.name} {n}"

    @tool
    @classmethod
    @documented
    def class_inside(cls, n: int):
        return f"{cls.name} {n}"

    @classmethod
    @tool
    @documented
    def class_outside(cls, n: int):
        return f"{cls.name} {n}"

    static_inside = tool(staticmethod(plain))
    static_outside = staticmethod(tool(plain))
    attribute = tool(plain)

    def look(self, tenant: str, n: int):
        return look(tenant, n)

    look.__doc__ = globals()["look"].__doc__
    partial_method = functools.partialmethod(look, "acme")


METHODS = ["inherited", "other_name", "typed_self", "wrapped_outside", "wrapped_inside", "attribute", "partial_method"]
ON_THE_CLASS = ["class_inside", "class_outside", "static_inside", "static_outside"]
CALLABLES = {
    "object": Shop(),
    "partial of an object": functools.partial(Shop()),
    "positional": positional,
    "partial": functools.partial(look, "acme"),
    "named partial": functools.update_wrapper(functools.partial(look, "acme"), look),
    "decorated partial": passing_on(functools.update_wrapper(functools.partial(look, tenant="acme"), look)),
    "cached": functools.lru_cache(plain),
    "decorator class": Counted(plain),
    "decorator without keywords": by_position_only(plain),
    "decorator that supplies an argument": for_acme(look),
    **{name: getattr(Shop(), name) for name in METHODS + ON_THE_CLASS},
    **{f"Shop.{name}": getattr(Shop, name) for name in ON_THE_CLASS},
}


@pytest.mark.parametrize("function", CALLABLES.values(), ids=CALLABLES)
async def test_every_sort_of_callable_gives_the_same_tool(function):
    assert tool(function).spec.description == "Look it up."
    assert properties(function) == {"n": {"type": "integer", "description": "Which one."}}
    assert await said(function, n=1) == "acme 1"


@pytest.mark.parametrize("method", [Shop.inherited, Shop.typed_self])
def test_a_method_without_its_object_is_refused(method):
    with pytest.raises(UsageError, match="Take it from an instance"):
        as_agent(ScriptedClient(), tools=[method])


async def test_a_built_in_and_a_class_are_tools():
    @dataclass
    class Note:
        text: str
        tags: list[str] = field(default_factory=list)

    class Booking(BaseModel):
        """Book a table."""

        guests: int = Field(gt=0, description="How many.")
        wishes: list[str] = Field(default_factory=list)

    assert await said(math.sqrt, x=9) == "3.0"
    assert await said(Note, text="Hi") == '{"text":"Hi","tags":[]}'
    assert tool(Note).spec.description == ""
    assert await said(Booking, guests=2) == '{"guests":2,"wishes":[]}'
    assert properties(Booking)["guests"] == {"type": "integer", "exclusiveMinimum": 0, "description": "How many."}
    assert tool(Booking).spec.description == "Book a table."


AFTER = "Important: never guess.\n\nNote:\n    It is slow.\n\nReturns:\n    The order.\n\nAsk first."
NUMPY_AFTER = "Returns\n-------\nstr\n    The order.\n\nNotes\n-----\nNever guess."
DOCSTRINGS = [
    (f"Find.\n\nArgs:\n    n (int): Which\n        one.\n\n{AFTER}", f"Find.\n\n{AFTER}"),
    ("Find.\nArgs:\n    n: Which one.\nNever guess.", "Find.\nNever guess."),
    ("Find.\n\nKeyword Args:\n  n: Which one.\n  old: Gone.", "Find.\n\nold: Gone."),
    ("Args:\n    n: Which one.", ""),
    (f"Find.\n\nParameters\n----------\nn : int\n    Which one.\n\n{NUMPY_AFTER}", f"Find.\n\n{NUMPY_AFTER}"),
    ("Find.\n\nParameters\n----------\nn\n    Which one.\n\nNever guess.", "Find.\n\nNever guess."),
    ("Find.\n\n:param n: Which\n    one.\n:type n: int\n:returns: It.\n\nAsk.", "Find.\n\n:returns: It.\n\nAsk."),
    ("Find.\n\n@param n: Which one.\n@return: It.", "Find.\n\n@return: It."),
]


@pytest.mark.parametrize(("docstring", "description"), DOCSTRINGS)
def test_the_model_reads_the_whole_docstring(docstring, description):
    def find(n: int): ...

    find.__doc__ = docstring.replace("\n", "\n    ")
    assert tool(find).spec.description == description
    assert properties(find)["n"]["description"].split() == ["Which", "one."]


@pytest.mark.parametrize("docstring", ["Find.\n\nArgs:\n    n -- which one", "Find.\n\nArgs:\nn: Which one."])
def test_a_docstring_in_no_known_style_is_read_as_it_is(docstring):
    def find(n: int): ...

    find.__doc__ = docstring
    assert tool(find).spec.description == docstring


@pytest.mark.parametrize(
    "note", ["Which.", Doc("Which."), Field(description="Which."), msgspec.Meta(description="Which.")]
)
def test_an_annotation_can_describe_its_parameter(note):
    def find(n: Annotated[int, note]): ...

    assert properties(find)["n"]["description"] == "Which."


@tool
def ship(parcels: list["Parcel"], spare: Optional["Parcel"] = None, mode: Literal["air"] = "air"):
    return parcels[0].kilos


class Parcel(BaseModel):
    kilos: int


class Depot:
    class Shelf(BaseModel):
        number: int

    @tool
    def store(self, shelf: "Shelf", ctx: "ToolContext"):
        return f"{shelf.number} {ctx.call.name}"


async def test_names_in_quotes_are_found_further_down_the_module_and_in_the_class():
    assert await said(ship, parcels=[{"kilos": 2}]) == "2"
    assert await said(Depot().store, shelf={"number": 3}) == "3 store"


async def test_a_type_that_the_model_never_sees_need_not_exist():
    def count(db: "Connection", table: str) -> "Row":
        return f"{db} {table}"

    assert await said(functools.partial(count, db="main"), table="orders") == "main orders"


class Filter(TypedDict):
    colour: str
    limit: NotRequired[int]


class Point(msgspec.Struct, rename="camel"):
    from_left: Annotated[int, msgspec.Meta(ge=0)]
    label: str = "here"


async def test_typed_dicts_and_structs_are_parameters():
    def draw(points: list[Point], only: Filter | None = None, **options: Unpack[Filter]):
        return repr((points, only, options))

    drawn = await said(draw, points=[{"fromLeft": 1}], only={"colour": "red"}, colour="blue")
    assert drawn == repr(([Point(1)], {"colour": "red"}, {"colour": "blue"}))
    assert "greater than or equal to 0" in await said(draw, points=[{"fromLeft": -1}], colour="blue")
    assert tool(draw).spec.schema["required"] == ["points", "colour"]


async def test_a_default_that_no_model_could_give_or_that_is_skipped_is_the_programs():
    shop = Shop()

    def where(n: int, shop: Shop = shop, tenant: SkipJsonSchema[str] = "acme"):
        return f"{shop.name} {tenant}"

    assert list(properties(where)) == ["n"]
    assert await said(where, n=1) == "acme acme"
    assert "Invalid arguments" in await said(where, n=1, tenant="globex")


class User(BaseModel):
    tenant: str


def current_user(): ...


class CurrentUser: ...


DEPENDS = Annotated[User, fastapi.Depends(current_user)]


class Form(BaseModel):
    user: DEPENDS


@dataclass
class Signed:
    by: Caller


MARKED = [
    DEPENDS,
    DEPENDS | None,
    TypeAliasType("Me", DEPENDS),
    Form,
    Annotated[User, fastapi.Security(current_user)],
    Annotated[str, fastapi.Header()],
    Annotated[str, fastapi.Cookie()],
    Annotated[User, InjectedToolArg],
    Annotated[User, current_user],
    Annotated[User, CurrentUser()],
    RunnableConfig,
    RunContext[User],
    Context,
    fastapi.Request,
    SkipJsonSchema[str],
    list[Injected[User]],
    Signed,
]


@pytest.mark.parametrize("kind", MARKED, ids=lambda kind: str(kind)[-30:].partition("0x")[0])
def test_another_frameworks_marker_is_refused_with_the_fix(kind):
    def orders(user: kind): ...

    with pytest.raises(UsageError, match=r"'user' of tool 'orders'.*Injected\[T\]"):
        tool(orders)
    assert properties(functools.partial(orders, user="ada")) == {}


@pytest.mark.parametrize("marker", [fastapi.Depends(current_user), fastapi.Header()])
def test_a_marker_is_refused_as_a_default_too(marker):
    def typed(user: User = marker): ...
    def untyped(n: int, user=marker): ...

    for function in (typed, untyped):
        with pytest.raises(UsageError, match=r"Injected\[T\]"):
            tool(function)


def test_metadata_that_only_describes_is_not_a_marker():
    class Unit: ...

    def walk(metres: Annotated[float, Unit()], page: Annotated[int, fastapi.Query(gt=0)]): ...

    assert list(properties(walk)) == ["metres", "page"]


def test_injected_is_seen_through_an_alias():
    def orders(user: TypeAliasType("Me", Injected[User])): ...

    assert properties(orders) == {}


class Basket(BaseModel):
    items: list[Parcel]
    size: int = 3


def label(labels: list[str] | None = None, basket: Basket | None = None, text: str | list[str] = "", n: int = 1):
    return repr((labels, basket, text, n))


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"labels": '["red", "blue"]'}, {"labels": ["red", "blue"]}),
        ({"basket": '{"items": "[{\\"kilos\\": 1}]"}'}, {"basket": Basket(items=[Parcel(kilos=1)])}),
        ({"labels": '["[1]"]', "text": '["a"]'}, {"labels": ["[1]"], "text": '["a"]'}),
        ({"n": None, "basket": {"items": [], "size": None}}, {"basket": Basket(items=[])}),
    ],
)
async def test_arguments_are_read_as_the_model_meant_them(sent, meant):
    assert await said(label, **sent) == label(**meant)


async def test_what_cannot_be_mended_is_still_invalid():
    def count(votes: dict[str, int]): ...

    calls = call("label", labels="red"), call("label", labels="[1]"), call("count", votes={"a": None})
    assert all("Invalid arguments" in result.content for result in await results([label, count], *calls))


def test_a_predicates_default_does_not_hide_a_shortened_name():
    def drop(environment: str, force: bool): ...

    with pytest.raises(UsageError, match="takes 'env'"):
        tool(drop, approval=lambda force, env=None: force or env == "prod")


async def test_an_iterable_is_checked_whole_and_can_be_read_twice():
    @tool(approval=lambda amounts: sum(amounts) > 100)
    def total(amounts: Iterable[int]):
        return sum(amounts)

    assert await said(total, amounts=[1, 2]) == "3"
    assert "Invalid arguments" in await said(total, amounts=[1, "two"])
