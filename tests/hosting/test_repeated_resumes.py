"""Resumes that come again under one run id."""

import pytest

from roundel.errors import ProviderError
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import Desk
from tests.support.agui import CALLERS, new_host


def hosted(desk):
    host = new_host()
    host.map_agui("/agui", desk.agent)
    return host, host.thread("desk", "t", owner=CALLERS["ada"])


async def test_a_repeated_resume_has_one_outcome_under_its_own_run_id():
    host, thread = hosted(Desk(call("refund", amount=5)))
    async with host.lifespan():
        yes = [(await thread.run("Refund")).approvals[0].approve()]
        await thread.run(resume=yes, run_id="click 1")
        first = await thread.run(resume=yes, run_id="click 2")
        again = await thread.run(resume=yes, run_id="click 2")
    assert first.text == "Done."
    assert again.text == "Done."


@pytest.mark.parametrize("second_id", ["r", "other"])
async def test_a_resume_that_went_on_has_one_outcome(second_id):
    host, thread = hosted(Desk(call("refund", amount=5), ProviderError("down")))
    async with host.lifespan():
        yes = [(await thread.run("Refund")).approvals[0].approve()]
        with pytest.raises(ProviderError):
            await thread.run(resume=yes, run_id="r")
        first = await thread.run(resume=yes, run_id=second_id)
        again = await thread.run(resume=yes, run_id=second_id)
    assert [m.role for m in again.messages] == [m.role for m in first.messages]
