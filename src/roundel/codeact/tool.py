"""CodeAct: the model writes Python that calls tools, and it runs in the Monty sandbox."""

import keyword
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from msgspec import json

from roundel.chat.options import ToolSpec
from roundel.codeact.run import CodeRun
from roundel.codeact.sandbox import Sandbox
from roundel.errors import ToolError, UsageError, needs_extra
from roundel.tools.context import ToolContext
from roundel.tools.offer import joined_instructions
from roundel.tools.passed_on import cite_passed_on
from roundel.tools.tool import Arguments, Tool, ToolSettings, ToolSource, as_tool, resolve_tools

with needs_extra("codeact"):
    from pydantic_monty import MountDir

_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python to run."}},
    "required": ["code"],
    "additionalProperties": False,
}
_INTRODUCTION = """\
Run Python in a sandbox. You get what it prints and the value of its last expression, or the error.
Nothing is kept from one run to the next. There is no network, and no third-party package. \
Part of the standard library is there, such as asyncio, json, re, math, datetime and pathlib.
Limits: {seconds:g} s of computing, {sleep:g} s of sleep, {calls} function calls, {output} characters of output."""
_FUNCTIONS = """\
The async functions below are defined. Await them, at the top level too, or run several with asyncio.gather. \
They return plain data, and raise RuntimeError if they fail, or PermissionError if the user refuses the call."""


class CodeAct(ToolSource):
    """One tool that runs the model's code, in which `tools` are async functions. Put it in an agent's `tools`.

    The code sees only the variables in `env` and the folders in `mounts`, which maps a path in the sandbox to a
    folder that it may read. For a writable one, pass a list of `pydantic_monty.MountDir` instead. Each piece of code
    gets a new process. A gated tool pauses it, and it later goes on from that point. `approval` gates the code itself.
    """

    def __init__(
        self,
        tools: Iterable[Any] = (),
        *,
        name: str = "run_code",
        env: Mapping[str, str] | None = None,
        mounts: Mapping[str, str | os.PathLike[str]] | Sequence[MountDir] = (),
        max_seconds: float = 10,
        max_sleep: float = 10,
        max_memory: int = 64 * 2**20,
        max_output: int = 20_000,
        max_calls: int = 200,
        **settings: Unpack[ToolSettings],
    ) -> None:
        if min(max_seconds, max_memory, max_output) <= 0 or min(max_sleep, max_calls) < 0:
            raise UsageError("CodeAct's limits must be above 0, though max_sleep and max_calls may be 0.")
        self._given = [as_tool(each) for each in tools]
        self._name = name
        self._settings = ToolSettings(timeout=None) | settings
        self._sandbox = Sandbox(
            env=dict(env or {}),
            mounts=_mount_dirs(mounts),
            max_seconds=max_seconds,
            max_sleep=max_sleep,
            max_memory=max_memory,
            max_output=max_output,
            max_calls=max_calls,
        )
        self.known_tools = [each for each in self._given if isinstance(each, Tool | ToolSource)]
        self._tool = None
        if not any(isinstance(each, ToolSource) for each in self._given):
            self._tool = self._with_functions(self._given)

    async def list_tools(self) -> Sequence[Tool]:
        functions = await resolve_tools(self._given)  # which also checks that this run has what they need
        return [self._tool or self._with_functions(functions.values())]

    def _with_functions(self, tools: Iterable[Any]) -> Tool:
        functions: dict[str, Tool] = {}
        for each in tools:
            if not isinstance(each, Tool):
                raise UsageError(f"'{each.name}' is only declared, so code cannot call it. Give it to the agent.")
            if functions.setdefault(_identifier(each.name), each) is not each:
                raise UsageError(f"Two tools would be named {_identifier(each.name)} in code. Rename one.")
        spec = ToolSpec(self._name, _describe(functions, self._sandbox), _PARAMETERS)
        return _CodeTool(spec, functions, self._sandbox, self._settings)


class _CodeTool(Tool):
    resumable = True

    def __init__(self, spec: ToolSpec, functions: dict[str, Tool], sandbox: Sandbox, settings: ToolSettings) -> None:
        super().__init__(spec, **settings)
        self._functions = functions
        self._sandbox = sandbox
        self.instructions = joined_instructions(each.instructions for each in functions.values())
        if any(each.around_model for each in functions.values()):
            self.around_model = cite_passed_on

    @property
    def is_stale(self) -> bool:  # type: ignore[override]
        return any(each.is_stale for each in self._functions.values())

    def validate(self, arguments: Arguments) -> Arguments:
        if not isinstance(arguments.get("code"), str):
            raise ToolError("Invalid arguments: code must be a string.")
        return {"code": arguments["code"]}

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> str:
        return await CodeRun(self._sandbox, self._functions, ctx).run(arguments["code"])


def _mount_dirs(mounts: Mapping[str, str | os.PathLike[str]] | Sequence[MountDir]) -> list[MountDir]:
    if not isinstance(mounts, Mapping):
        return list(mounts)
    try:
        return [
            MountDir(host_path=os.fspath(host), virtual_path=path, mode="read-only") for path, host in mounts.items()
        ]
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"mounts must map absolute paths in the sandbox to folders that exist: {error}") from error


def _identifier(name: str) -> str:
    name = re.sub(r"^(?=\d)|-", "_", name)
    if keyword.iskeyword(name):
        return f"{name}_"
    return name


def _describe(functions: Mapping[str, Tool], sandbox: Sandbox) -> str:
    sections = [
        _INTRODUCTION.format(
            seconds=sandbox.max_seconds, sleep=sandbox.max_sleep, calls=sandbox.max_calls, output=sandbox.max_output
        )
    ]
    if sandbox.mounts:
        sections.append("Folders: " + ", ".join(f"{each.virtual_path} ({each.mode})" for each in sandbox.mounts))
    if sandbox.env:
        sections.append(f"Environment variables: {', '.join(sandbox.env)}")
    if functions:
        sections.append(_FUNCTIONS)
    for name, tool in functions.items():
        schema = tool.spec.schema
        sections.append(
            f"async def {name}({', '.join(schema.get('properties', ()))})\n"
            f"    {tool.spec.description}\n    Arguments: {json.encode(schema).decode()}"
        )
    return "\n\n".join(sections)
