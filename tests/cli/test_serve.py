import signal

import httpx
import pytest

EXTRAS = ["a2a", "asyncpg", "dbos", "huggingface_hub", "mcp", "mistralrs", "openai", "opentelemetry", "redis"]


def test_a_bare_agent_is_served_to_its_local_user_with_no_extra(cli):
    for name in EXTRAS:
        cli.write(f"{name}.py", f"raise ModuleNotFoundError(name={name!r})")
    with cli.serving("serve", "app:agent") as (_, url):
        assert cli.run("chat", f"{url}/agent", input="Hi\n").stdout == "1: Hi\n"
        body = {"model": "echo", "messages": [{"role": "user", "content": "Hi"}]}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body)
        assert reply.json()["choices"][0]["message"]["content"] == "1: Hi"
        assert httpx.get(f"{url}/_console/api/agents").json()["office"]["url"] == "./admin"
        assert httpx.get(f"{url}/admin/runs").json()["items"][-1]["status"] == "finished"
        assert httpx.get(f"{url}/agent/threads", headers={"x-forwarded-for": "127.0.0.1"}).status_code == 401


def test_a_bare_agent_is_refused_any_other_address(cli):
    assert "no authentication" in cli.error("serve", "app:agent", "--host", "127.0.0.2")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_shuts_the_host_down_quietly(cli, stop):
    cli.write(
        "closing.py",
        "from collections.abc import Iterator\nfrom app import host\n"
        "@host.service\ndef pool() -> Iterator[int]:\n    yield 1\n    print('closed', flush=True)",
    )
    with cli.serving("serve", "closing:host") as (process, _):
        process.send_signal(stop)
        assert process.stdout.read().endswith("closed\n")
        assert process.stderr.read() == ""


def test_check_shows_routes_and_lifetimes_and_opens_no_store(cli):
    rows = [line.split() for line in cli.run("check", "app:host").stdout.splitlines()]
    assert ["/echo", "AG-UI", "echo", "scoped"] in rows
    assert ["agent", "echo", "scoped", "Caller"] in rows
    assert "selector)" in next(row for row in rows if "/agents/{name}" in row)
    assert not (cli.folder / "roundel.db").exists()
