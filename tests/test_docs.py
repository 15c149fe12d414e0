"""Runs the manual's examples in an empty folder, in front of a scripted model."""

import asyncio
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import sysconfig
import typing
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx
import openai.types.shared.chat_model
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.providers.upstream import Responses
from tests.support import models
from tests.support.pages import run_page
from tests.support.programs import ROOT, free_port, listening, program
from tests.support.serving import serve

WALKTHROUGHS = [ROOT / "README.md", ROOT / "docs/tutorial.md"]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SERVERS = ("scripts/demo", "roundel serve ", "uvicorn ")
REFERENCE = ROOT / "docs/reference.md"


def instance_of(schema, root):
    if "$ref" in schema:
        return instance_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema or "enum" in schema:
        return instance_of(schema["anyOf"][0], root) if "anyOf" in schema else schema["enum"][0]
    if schema.get("type") == "object":
        return {name: instance_of(each, root) for name, each in schema.get("properties", {}).items()}
    return {"string": "text", "boolean": True, "array": [], "null": None}.get(schema.get("type"), 1)


def answer(body):
    """Fills a schema, repeats a tool's result, calls a shop's tool when asked about an order, or says hello."""
    last = body["messages"][-1]
    if schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
        return {"content": json.dumps(instance_of(schema, schema))}
    if last["role"] == "tool":
        return {"content": last["content"]}
    text, offered = str(last["content"]), [each["function"]["name"] for each in body.get("tools", [])]
    name = "refund_order" if text.startswith("Refund") else "look_up_order"
    if name in offered and (number := re.search(r"order (\d+)", text)):
        function = {"name": name, "arguments": json.dumps({"number": int(number[1])})}
        return {"tool_calls": [{"index": 0, "id": "call", "type": "function", "function": function}]}
    return {"content": "Hello."}


async def complete(request):
    delta = answer(await request.json())
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": "stop" if "content" in delta else "tool_calls"}]}
    return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")


async def respond(request):
    """The same answers in the Responses API."""
    body = await request.json()
    last = body["input"][-1]
    asked = {
        "messages": [{"role": last.get("role", "tool"), "content": last.get("content", last.get("output"))}],
        "tools": [{"function": each} for each in body.get("tools", []) if each["type"] == "function"],
        "response_format": {"json_schema": body.get("text", {}).get("format", {})},
    }
    delta = answer(asked)
    calls = [("call", each["function"]["name"], each["function"]["arguments"]) for each in delta.get("tool_calls", [])]
    return Response(Responses.says([delta["content"]] if not calls else "", calls), media_type="text/event-stream")


@pytest.fixture
async def env():
    routes = [
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/responses", respond, methods=["POST"]),
    ]
    async with serve(Starlette(routes=routes)) as url:
        keys = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
        yield os.environ | keys | {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}


def run(command, folder, env):
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}"
    return done.stdout


def python_of(page):
    return "\n".join(code for language, code in BLOCK.findall(page.read_text()) if language == "python")


@pytest.mark.parametrize("page", [p for p in PAGES if python_of(p) and p not in WALKTHROUGHS], ids=lambda p: p.name)
async def test_examples_run(page, env, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page))
    assert await asyncio.to_thread(run_page, tmp_path / "page.py", env) == 0


def commands_in(language, code):
    """Each command of a shell block, with the lines of output that the page shows for it."""
    code = code.replace("\\\n", "").replace("/path/to/roundel", str(ROOT))
    if language == "sh":
        return [(line.partition("  #")[0].strip(), []) for line in code.splitlines()]
    assert language == "console", f"A block of {language!r} cannot be run."
    return [(command, shown) for command, *shown in map(str.splitlines, re.split(r"(?m)^\$ ", code)[1:])]


def scratch_environment(venv):
    """Makes a venv that borrows this one's packages, so that pip installs only Roundel. Returns its variables."""
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    path = os.pathsep.join([str(venv / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"PATH": path, "ROUNDEL_VENV": str(venv)}


def follow(page, folder, env):
    """Does what a reader would. A server runs on a free port in place of 8000, until the next one starts."""
    text, bash, port = page.read_text(), program("bash"), None
    with ExitStack() as server:
        for block in BLOCK.finditer(text):
            language, code = block.groups()
            if language == "python":
                (folder / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
                continue
            for command, shown in commands_in(language, code):
                if command == "scripts/test":  # it is what runs this test
                    assert command in (ROOT / ".ci/run").read_text()
                elif command.startswith(SERVERS):
                    server.close()
                    port, cwd = free_port(), ROOT if command.startswith("scripts/") else folder
                    server.enter_context(listening([bash, "-c", f"{command} --port {port}"], port, env=env, cwd=cwd))
                    console = re.search(r"http://127.0.0.1:8000([\w/]*)", text[block.start() :])[1]
                    assert "<html" in httpx.get(f"http://127.0.0.1:{port}{console}", timeout=500).text, command
                else:
                    output = run([bash, "-o", "pipefail", "-c", command.replace(":8000", f":{port}")], folder, env)
                    parts = [re.escape(part.strip()) for line in shown for part in line.split("...")]
                    assert re.search(".*".join(filter(None, parts)), output, re.DOTALL), f"{command}\n{output}"


@pytest.mark.xdist_group("llama")
@pytest.mark.timeout(600)  # the demo's first run downloads its model
@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.name)
async def test_a_reader_can_follow_every_block(page, env, tmp_path):
    program("curl")
    await asyncio.to_thread(follow, page, tmp_path, env | scratch_environment(tmp_path / ".venv"))


def headings(page):
    return re.findall(r"(?m)^#+ (.+)", BLOCK.sub("", page.read_text()))


@cache
def anchors(page):
    """As GitHub makes them: a heading that comes again is numbered."""
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings(page))
    return {*counts, *(f"{anchor}-{number}" for anchor, count in counts.items() for number in range(1, count))}


def test_links_reach_their_pages_and_headings():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_examples_name_only_the_current_models():
    named = set()
    for path in [*PAGES, *ROOT.glob("examples/*.py")]:
        named.update(re.findall(r"\b(?:gpt|claude|gemini)-[\w.-]*\w", path.read_text()))
    assert named == {models.OPENAI, models.CLAUDE, models.CLAUDE_ON_BEDROCK, models.GEMINI}


def test_openai_has_announced_no_end_for_the_manuals_model():
    current, _, deprecated = inspect.getsource(openai.types.shared.chat_model).partition("Deprecated values")
    assert f'"{models.OPENAI}"' in current
    assert f'"{models.OPENAI}"' not in deprecated


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    pages = [page.name for page in ROOT.glob("docs/*.md") if page != index]
    assert [name for name in pages if f"({name})" not in index.read_text()] == []


def test_no_lock_file_has_a_download_address():
    folders = ["examples/*", "tests/node/*", "benchmarks/peers/*"]
    locks = [lock for folder in folders for lock in ROOT.glob(f"{folder}/package-lock.json")]
    assert locks
    assert [lock for lock in locks if '"resolved"' in lock.read_text()] == []


def test_the_reference_is_current():
    run([sys.executable, ROOT / "scripts/reference", "--check"], ROOT, None)


def test_every_name_of_a_package_that_the_manual_imports_has_a_reference_entry():
    imports = re.findall(r"(?m)^from (roundel[\w.]*) import (.+)", "\n".join(map(python_of, PAGES)))
    public = set()
    for module, names in imports:
        if not module.startswith("roundel.cli.demo"):  # an application to copy, and no part of the API
            public.update(names.split(", "), getattr(importlib.import_module(module), "__all__", []))
    assert "Host" in public
    assert public - set(headings(REFERENCE)) == set()


def test_every_type_in_a_public_signature_has_a_reference_entry():
    source = "\n".join(path.read_text() for path in ROOT.glob("src/roundel/**/*.py"))
    defined = re.findall(r"(?m)^(?:class )?([A-Z]\w+)(?=\(|:$|: TypeAlias)", source)
    type_variables = re.findall(r"(?m)^(\w+) = TypeVar", source)
    ours = set(defined) - set(type_variables) - set(dir(typing))
    signatures = re.findall(r"(?m)^(?:- )?`([^`]+)`\\?$", REFERENCE.read_text())
    named = set(re.findall(r"(?<![\w.'])[A-Z]\w+", " ".join(signatures)))
    assert "EarlierCall" in named & ours
    assert (named & ours) - set(headings(REFERENCE)) == set()
