import json
import subprocess
import sys

import pytest

from tests.hosting.endpoints.agui.desk import Desk, contents, idle
from tests.support.agui import connect, new_host, user
from tests.support.programs import ROOT, program


@pytest.mark.timeout(400)
def test_three_replicas_lose_nothing_in_a_round_of_every_fault():
    program("nginx", "/usr/sbin")
    program("redis-server")
    options = ["--turns", "100", "--rate", "2", "--retry-seconds", "1", "--patience", "200"]
    command = [sys.executable, ROOT / "benchmarks/replicas.py", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert all(counts[each] for each in ("kill", "freeze", "restart_postgres", "restart_redis", "refunds")), counts
    assert counts["finished_from_code"] and counts["decisions"] and counts["results"]
    assert counts["stale_refused"], "no frozen replica tried to write, so the fence was not tested"


async def test_a_request_whose_client_left_while_it_waited_does_not_turn_the_thread_back():
    host = new_host()
    host.map_agui("/agui", Desk().agent)
    async with connect(host) as client:
        for message in (user("1", "First"), user("2", "Second")):
            await client.run(message)
        waiting = [{"type": "http.request", "body": json.dumps(client.body(user("1", "First"))).encode()}]

        async def receive():
            return waiting.pop() if waiting else {"type": "http.disconnect"}

        async def send(message):
            pass

        headers = [(b"authorization", b"Bearer ada"), (b"content-type", b"application/json")]
        await host({"type": "http", "method": "POST", "path": "/agui", "headers": headers}, receive, send)
        assert contents(await idle(client)) == ["First", "Done.", "Second", "Done."]
