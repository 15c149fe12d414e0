"""Runs each page's Python blocks, in order, as one script in an empty folder, in front of a scripted model."""

import asyncio
import json
import os
import re
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.support.programs import ROOT
from tests.support.serving import serve

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUN = """
import ast, asyncio, sys, types
page = sys.modules["page"] = types.ModuleType("page")
code = compile(open("page.py").read(), "page.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if coroutine := eval(code, vars(page)):
    asyncio.run(coroutine)
"""


def instance_of(schema, root):
    if "$ref" in schema:
        return instance_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema or "enum" in schema:
        return instance_of(schema["anyOf"][0], root) if "anyOf" in schema else schema["enum"][0]
    if schema.get("type") == "object":
        return {name: instance_of(each, root) for name, each in schema.get("properties", {}).items()}
    return {"string": "text", "boolean": True, "array": [], "null": None}.get(schema.get("type"), 1)


async def complete(request):
    schema = (await request.json()).get("response_format", {}).get("json_schema", {}).get("schema")
    text = json.dumps(instance_of(schema, schema)) if schema else "Hello."
    chunk = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}
    return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
async def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    async with serve(Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])) as url:
        env = os.environ | {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
        env |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", RUN, cwd=tmp_path, env=env, stderr=asyncio.subprocess.PIPE
        )
        _, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()


def test_links_between_pages_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
