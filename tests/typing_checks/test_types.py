"""mypy and pyright, both strict, accept users' right code and report the wrong."""

import json
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from roundel import ChatOptions, Request, Response
from roundel.chat.exchange import RequestChanges, ResponseChanges
from roundel.chat.options import OptionChanges
from tests.support.programs import ROOT, program

USERS_CODE = Path(__file__).with_name("users_code.py")


def printed_by(*command):
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True).stdout


def mypy():
    printed = printed_by(sys.executable, "-m", "mypy", "--strict", "--output=json", USERS_CODE)
    found = [json.loads(line) for line in printed.splitlines() if line]
    return [(each["line"], each["message"]) for each in found if each["severity"] == "error"]


def pyright():
    # The script that the package ships. Its own launcher would look for newer versions, and download them.
    script = files("pyright") / "dist" / "index.js"
    options = ["--outputjson", "--project", USERS_CODE.parent, "--pythonpath", sys.executable]
    found = json.loads(printed_by(program("node"), script, *options))["generalDiagnostics"]
    return [(each["range"]["start"]["line"] + 1, each["message"]) for each in found]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_the_wrong_lines_and_no_others_are_reported(checker):
    lines = dict(enumerate(USERS_CODE.read_text().splitlines(), 1))
    wrong = {number for number, line in lines.items() if line.endswith("# wrong")}
    reported = checker()
    assert [(number, message) for number, message in reported if number not in wrong] == []
    assert [lines[number] for number in sorted(wrong - dict(reported).keys())] == []


@pytest.mark.parametrize(
    ("kind", "changes"), [(ChatOptions, OptionChanges), (Request, RequestChanges), (Response, ResponseChanges)]
)
def test_type_checkers_know_every_field_that_replace_takes(kind, changes):
    assert list(changes.__annotations__) == list(kind.__struct_fields__)
