import subprocess
import sys
from contextlib import aclosing

import pytest

from roundel import SessionKey
from roundel.stores import Filter, store_from_url
from tests.stores.released import format1
from tests.stores.rows import bodies
from tests.support.programs import ROOT

pytestmark = pytest.mark.xdist_group("postgres")


@pytest.mark.parametrize("stage", ["begun", "finished"])
async def test_a_released_worker_that_is_still_running_fails_on_every_operation(empty_url, stage, tmp_path):
    command = [sys.executable, "-m", "tests.stores.released.worker", empty_url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    async with aclosing(store_from_url(empty_url)) as store:
        with subprocess.Popen(command, cwd=ROOT, env=format1.unpack_released(tmp_path), **pipes) as worker:
            assert worker.stdout.readline() == "ready\n"
            async with aclosing(store.migrate()) as steps:
                await anext(steps)
            if stage == "finished":
                await store.open()
            outcomes = worker.communicate("\n")[0].splitlines()
        assert [line.split()[0] for line in outcomes] == ["raised"] * 10, outcomes
        assert "Upgrade Roundel" in outcomes[-1]
        assert bodies(await store.get_session(SessionKey("acme", "support", "t"))) == {"+/kept": b"1"}
        assert len((await store.find_sessions(Filter())).sessions) == 1
