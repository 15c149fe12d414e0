"""A host makes garbage collections rarer while it runs, and respects a program's own setting."""

import gc

import pytest

from tests.support.agui import new_host


@pytest.fixture(autouse=True)
def restore_thresholds():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


async def test_the_threshold_is_raised_only_while_the_host_runs():
    gc.set_threshold(700, 10, 10)
    async with new_host().lifespan():
        assert gc.get_threshold()[0] > 700
    assert gc.get_threshold()[:2] == (700, 10)


@pytest.mark.parametrize("own", [0, 50_000])
async def test_a_program_that_collects_less_often_or_never_keeps_its_setting(own):
    gc.set_threshold(own)
    async with new_host().lifespan():
        assert gc.get_threshold()[0] == own
