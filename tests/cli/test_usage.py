import asyncio
import csv
import io
from contextlib import aclosing
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from roundel.cli.app import app
from roundel.errors import UsageError
from roundel.stores import SqliteStore
from tests.support.money import calls

JANUARY, FEBRUARY = (datetime(2027, month, 1, tzinfo=UTC).timestamp() for month in (1, 2))
NAMES = ["=1+1", " @SUM(A1)", "a;-2", "\t+3", "b\n=4", 'Zoë, "Z"\x1b']


@pytest.fixture
def store(tmp_path):
    async def fill():
        async with aclosing(SqliteStore(tmp_path / "roundel.db")) as store:
            await store.add_usage(calls(2, "0.0000001", at=JANUARY) + calls(1, "1200", at=FEBRUARY))
            await store.add_usage(calls(1, "0.5", tenant="globex", at=JANUARY) + calls(1, None, tenant="globex", at=1))
            await store.add_usage([calls(1, None, tenant="odd", user=name, at=1)[0] for name in NAMES])

    asyncio.run(fill())
    return f"sqlite:///{tmp_path}/roundel.db"


def usage(store, *arguments):
    return CliRunner().invoke(app, ["usage", "--store", store, *arguments], catch_exceptions=False).stdout


def test_the_table_never_shows_a_part_as_the_whole(cli, store):
    assert cli.run("usage").stdout.splitlines() == [
        "TENANT  CALLS  INPUT  OUTPUT  COST",
        "acme    3      30     0       $1,200.0000002",
        "globex  2      20     0       unknown ($0.50, and 1 call with no price)",
        "odd     6      60     0       unknown",
    ]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("--tenant acme --by month,model", ["2027-01,mine,0.0000002", "2027-02,mine,1200.00"]),
        ("--user ada --by model --month 2027-01", ["acme,mine,0.0000002", "globex,mine,0.50"]),
        ("--tenant acme --by user --by day --since 2027-01-31T23:00", ["acme,ada,2027-02-01,1200.00"]),
        ("--tenant globex --until 2027-01-02", ["globex,"]),
        ("--agent other", []),
    ],
)
def test_filters_and_groups(store, arguments, expected):
    heads, *rows = csv.reader(io.StringIO(usage(store, "--csv", *arguments.split())))
    assert [",".join([*row[: heads.index("calls")], row[heads.index("cost")]]) for row in rows] == expected


def test_no_name_is_a_formula_in_a_spreadsheet(store):
    rows = csv.DictReader(io.StringIO(usage(store, "--csv", "--tenant", "odd", "--by", "user")))
    assert {row["user"] for row in rows} == {"'=1+1", "' @SUM(A1)", "a;'-2", "'\t'+3", "b\n'=4", 'Zoë, "Z"'}


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("--by colour", "A report is by tenant, user"),
        ("--month January", "written as 2027-01"),
        ("--since yesterday", "--since is written as"),
        ("--month 2027-01 --until 2027-01-05", "not both"),
    ],
)
def test_mistakes_are_named(store, arguments, words):
    with pytest.raises(UsageError, match=words):
        usage(store, *arguments.split())
