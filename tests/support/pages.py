"""Runs a page's Python as one script that may use `await`, in a process of its own."""

import ast
import asyncio
import multiprocessing
import os
import sys
import types
from pathlib import Path

# Most pages spend longer on these imports than on their examples, so each is forked from a process that has them.
COMMON_IMPORTS = ["aiohttp", "httpx", "roundel.hosting", "roundel.middleware", "roundel.testing", "roundel.workflows"]


def run_page(path, env):
    """Returns the script's exit code. It runs in its folder, and prints to this process's streams."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *COMMON_IMPORTS])
    process = context.Process(target=_execute, args=(Path(path), env))
    process.start()
    process.join()
    return process.exitcode


def _execute(path, env):
    os.chdir(path.parent)
    os.environ.update(env)
    page = sys.modules["page"] = types.ModuleType("page")
    code = compile(path.read_text(), path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, vars(page)):
        asyncio.run(coroutine)
