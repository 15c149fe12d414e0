import os
import pty
import select
import signal
import subprocess

import pytest

TARGETS = ["app:agent", "app:host --key a"]


@pytest.mark.parametrize("target", [*TARGETS, "app.py:client"])
def test_piped_lines_are_one_conversation_and_only_answers_reach_stdout(cli, target):
    assert cli.run("chat", *target.split(), input="one\n\ntwo").stdout == "1: one\n3: two\n"


@pytest.mark.parametrize("target", TARGETS)
def test_only_a_yes_approves(cli, target):
    done = cli.run("chat", *target.split(), input="pay\ny\npay\nyesterday\npay\n")
    refused = "The call was not run: the user refused it."
    assert done.stdout.splitlines() == ["Paid 5.", f"{refused} Their reason: yesterday", refused]
    assert done.stderr.count("Allow pay(amount=5)? [y/N]") == 3


def test_a_models_text_cannot_steer_the_terminal(cli):
    assert cli.run("chat", "app:agent", input="a\x1b[2Jb\x07\n").stdout == "1: a[2Jb\n"


def test_a_thread_is_continued_at_a_url_with_the_given_header(cli):
    with cli.serving("serve", "app:host") as (_, url):
        cli.run("chat", f"{url}/echo", "--key", "a", "--thread", "t", input="one\n")
        again = cli.run("chat", f"{url}/agents/echo", "-H", "X-API-Key: a", "--thread", "t", input="two\n")
    assert again.stdout == "3: two\n"


def test_at_a_keyboard_an_error_or_ctrl_c_ends_only_the_turn(cli):
    cli.write(
        "slow.py",
        "import asyncio\nfrom roundel import RoundelError\nfrom roundel.testing import ScriptedClient\n"
        "client = ScriptedClient(['Thinking', asyncio.Event()], RoundelError('Broken'), 'Fine')",
    )
    ours, theirs = pty.openpty()
    shown = b""

    def wait_for(text):
        nonlocal shown
        while text not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        shown = shown.partition(text)[2]

    ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    # A test run that was started in the background would pass on its ignored SIGINT.
    ends["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*cli.command, "chat", "slow:client"], cwd=cli.folder, **ends) as process:
        try:
            for answer in (b"Thinking", b"Error: Broken", b"Fine"):
                wait_for(b"> ")
                os.write(ours, b"go\n")
                wait_for(answer)
                if answer == b"Thinking":
                    process.send_signal(signal.SIGINT)
            wait_for(b"> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_logged_error_cannot_steer_the_terminal(cli):
    cli.write(
        "bad.py",
        "from app import *\nhost.map_agui('/bad', as_agent(ScriptedClient(ValueError(f'a{chr(27)}[2Jb')), name='bad'))",
    )
    assert "a[2Jb" in cli.run("chat", "bad:host", "--key", "a", "--path", "bad", input="Hi\n", status=1).stderr


def test_text_outside_the_terminals_encoding_gives_no_traceback(cli):
    cli.env["PYTHONIOENCODING"] = "ascii"
    assert cli.run("chat", "app:agent", input="é\n").stdout == "1: \\ufffd\\ufffd\n"
