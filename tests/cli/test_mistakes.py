"""An ordinary mistake gives one clear line and no traceback."""

import socket

import pytest

import roundel

HOST = "from roundel.hosting import *\nhost = Host(auth=SingleUser(), store='sqlite:///{}')\n"
OPENAI = "from roundel.providers import OpenAIChat\nclient = OpenAIChat('m'{})\n"
FILES = {
    "needy.py": "import not_installed",
    "keyless.py": OPENAI.format(""),
    "unmapped.py": HOST.format("a.db") + "host.map_agui('/a', 'ghost')",
    "storeless.py": HOST.format("app.py/a.db"),
}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve app", "module:object"),
        ("serve nowhere.deep:host", "no module 'nowhere.deep'"),
        ("serve nowhere.py:host", "no file nowhere.py"),
        ("serve app:hots", "app:agent or app:host"),
        ("serve app:pay", "Host or Agent"),
        ("serve needy:host", "imports not_installed"),
        ("serve storeless:host --port 0", "a.db"),
        ("serve app:host --store sqlite://", "its own store"),
        ("check unmapped:host", "'ghost', which is not registered"),
        ("chat keyless:client", "OPENAI_API_KEY"),
        ("chat app:host", "401"),
        ("chat localhost:8000/agent", "begin it with http://"),
        ("chat app:agent --thread t", "--thread needs"),
        ("chat app:host -H token", "Name: value"),
        ("demo --tenant initech", "acme or globex"),
        ("demo --chat --model gpt", "provider:model"),
        ("threads list", "no store at"),
        ("threads list --store desk.db", "sqlite:///desk.db"),
    ],
)
def test_a_mistake_is_named(cli, command, cause):
    for name, text in FILES.items():
        cli.write(name, text)
    assert cause in cli.error(*command.split(), input="Hi\n")


def test_a_port_in_use_is_named_before_a_model_is_loaded(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in cli.error("demo", "--port", port)


def test_a_server_that_is_down_is_named(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        cli.write("down.py", OPENAI.format(f", base_url='http://{address}/v1', max_retries=0"))
        assert address in cli.error("chat", "down:client", input="Hi\n")
        assert address in cli.error("chat", f"http://{address}/agent", input="Hi\n")
        cli.env |= {"OPENAI_BASE_URL": f"http://{address}/v1", "OPENAI_API_KEY": "unused"}
        done = cli.run("demo", "--chat", "--model", "openai:x", input="Hi\n", status=1)
        greeting, *_retries, error = done.stderr.splitlines()
        assert greeting.startswith("Talking to") and error.startswith("Error: ") and address in error


def test_a_missing_extra_is_named(cli):
    cli.write("mistralrs.py", "raise ModuleNotFoundError(name='mistralrs')")
    assert "'local' extra" in cli.error("demo", "--chat")


def test_a_bug_in_the_users_own_module_keeps_its_traceback(cli):
    cli.write("buggy.py", "1 / 0")
    assert 'buggy.py", line 1' in cli.run("check", "buggy:host", status=1).stderr


def test_version(cli):
    assert cli.run("--version").stdout == f"roundel {roundel.__version__}\n"
