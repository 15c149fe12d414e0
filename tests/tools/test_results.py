"""A result that can be used reaches the model."""

import collections
import fractions
import json
import sqlite3
from types import MappingProxyType, SimpleNamespace

import attrs
import msgspec
import numpy
import pandas
import pytest
import sqlalchemy
from sqlalchemy import orm

from roundel import CodeAct, Media, Session, Text, as_agent, tool
from roundel.testing import ScriptedClient, call
from tests.tools.calling import results, said

IMAGE = Media("image", "image/png", "AAAA")


class Page(msgspec.Struct, rename="camel", tag=True):
    page_number: object
    note: object = msgspec.UNSET


@attrs.define
class Pin:
    x: int


def returning(value):
    return tool(lambda: value, name="give")


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({"hits": numpy.int64(3), "ok": numpy.bool_(True)}, {"hits": 3, "ok": True}),
        ({numpy.int64(1): numpy.array([[1.5], [numpy.nan]], "float32")}, {"1": [[1.5], ["NaN"]]}),
        (numpy.array(["2030-01-02"], "datetime64[ns]"), ["2030-01-02T00:00:00.000000000"]),
        (
            pandas.DataFrame({"n": [1, None], "on": pandas.to_datetime(["2030-01-02", None])}),
            [{"n": 1, "on": "2030-01-02T00:00:00"}, {"n": None, "on": None}],
        ),
        (pandas.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").sum(), [{"k": "a", "n": 3}]),
        (pandas.Series({"a": 1}), {"a": 1}),
        ([Page(numpy.int8(1))], [{"type": "Page", "pageNumber": 1}]),
        ((Pin(1), SimpleNamespace(y=2), MappingProxyType({"z": 3})), [{"x": 1}, {"y": 2}, {"z": 3}]),
        ([range(2), {"a": 1}.keys(), collections.deque([1])], [[0, 1], ["a"], [1]]),
        ({"share": fractions.Fraction(1, 3)}, {"share": "1/3"}),
        ({"file": "caf\udce9"}, {"file": "caf?"}),
    ],
)
async def test_a_value_becomes_json(value, data):
    assert json.loads(await said(returning(value))) == data


async def test_rows_keep_their_column_names():
    def rows(query: str):
        db = sqlite3.connect(":memory:")
        db.row_factory = sqlite3.Row
        return db.execute(query)

    assert await said(rows, query="select 1 as id, 'tea' as item") == '[{"id":1,"item":"tea"}]'
    assert await said(rows, query="select 1 as id, 2 as id") == '[[["id",1],["id",2]]]'


async def test_sqlalchemys_rows_and_objects():
    class Base(orm.DeclarativeBase): ...

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        item: orm.Mapped[str]

    Base.metadata.create_all(engine := sqlalchemy.create_engine("sqlite://"))
    with orm.Session(engine) as db:
        db.add(order := Order(item="tea"))
        db.commit()
        assert await said(returning(order)) == '{"id":1}'
        query = sqlalchemy.select(Order.id, Order.item)
        for found in (db.execute(query).all(), db.execute(query).mappings().all(), [db.get(Order, 1)]):
            assert await said(returning(found)) == '[{"id":1,"item":"tea"}]'
    engine.dispose()


async def test_an_async_iterator_is_read_to_its_end():
    async def numbers():
        yield 1

    assert await said(returning(numbers())) == "[1]"


@pytest.mark.parametrize("around", [lambda value: value, lambda value: [Text(""), value]])
async def test_media_is_attached_from_anywhere_in_a_result(around):
    [result] = await results([returning(around({"page": "/home", "picture": IMAGE}))], call("give"))
    assert json.loads(result.content) == {"page": "/home", "picture": "[attached image 1]"}
    assert result.media == (IMAGE,)


async def test_code_gets_the_data_around_media():
    tools = [CodeAct([returning({"page": "/home", "picture": IMAGE})])]
    [result] = await results(tools, call("run_code", code="(await give())['page']"))
    assert result.content == "/home"


async def test_one_odd_value_does_not_lose_the_rest_and_gives_no_secret_away():
    class Client:
        def __init__(self):
            self.api_key = "hunter2"

    told = json.loads(await said(returning([1, Client(), OSError("hunter2")])))
    assert told == [1, "[a Client, which cannot be shown]", "Error: this failed unexpectedly."]


async def test_a_subclass_of_str_can_be_saved():
    session = Session()
    agent = as_agent(ScriptedClient(call("give"), "Done"), tools=[returning(numpy.str_("tea"))])
    await agent.run("Go", session=session)
    assert Session.from_json(session.to_json()).messages[2].tool_results[0].content == "tea"


async def test_an_iterator_is_read_before_middleware_can_use_it_up():
    async def numbers():
        return iter([1, 2])

    async def peek(ctx, call_next):
        value = await call_next()
        assert sum(value) == 3
        return value

    async def around_tools(request, emit, call_next):
        return await call_next(request.replace(hooks=(peek,)), emit)

    agent = as_agent(ScriptedClient(call("numbers"), "Done"), tools=[numbers]).use(around_tools)
    assert (await agent.run("Go")).messages[1].tool_results[0].content == "[1,2]"
