import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

APP = """
from roundel import as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.testing import ScriptedClient, call


@tool(approval=True)
def pay(amount: int) -> str:
    return f"Paid {amount}."


def reply(request):
    last = request.messages[-1]
    if last.tool_results:
        return last.tool_results[0].content
    return call("pay", amount=5) if last.text == "pay" else f"{len(request.messages)}: {last.text}"


client = ScriptedClient(otherwise=reply)
agent = as_agent(client, name="echo", tools=[pay])
host = Host(auth=ApiKeys({"a": Caller("ada", "acme"), "b": Caller("bo", "globex")}))


@host.agent("echo", lifetime="scoped")
def echo(caller: Caller):
    return agent


host.map_agui("/agents/{name}", select=lambda ctx: ctx.request.path_params["name"])
host.map_agui("/echo", "echo")
"""


class Cli:
    """Runs the real command in a folder that has an `app.py`."""

    def __init__(self, folder):
        self.folder, self.command = folder, [sys.executable, "-m", "roundel"]
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "ROUNDEL_"))}
        self.write("app.py", APP)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def run(self, *arguments, input="", status=0):
        command = [*self.command, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, input=input, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    def error(self, *arguments, input=""):
        """The one line that a failing command prints."""
        [line] = self.run(*arguments, input=input, status=1).stderr.splitlines()
        assert line.startswith("Error: ")
        return line

    @contextmanager
    def serving(self, *arguments):
        """Yields the process and the first URL that it prints."""
        command, pipe = [*self.command, *arguments, "--port", "0"], subprocess.PIPE
        with subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=pipe, stderr=pipe, text=True) as process:
            try:
                url = re.search(r"http://[\d.]+:\d+", process.stdout.readline())
                assert url, process.stderr.read()
                yield process, url[0]
            finally:
                process.kill()


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
