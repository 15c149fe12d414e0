"""A host makes garbage collections rarer while it runs, and respects a program's own setting."""

import gc
import weakref

import pytest

from roundel import ChatOptions
from roundel.middleware import Cache, Fallback, Window
from roundel.testing import ScriptedClient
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


@pytest.mark.parametrize("layer", [Window(1000), Cache(), Fallback(ScriptedClient())], ids=lambda it: type(it).__name__)
async def test_a_request_is_freed_without_a_collection(layer):
    def look_up() -> str:
        """Only the request holds this."""

    gc.set_threshold(0)
    model = ScriptedClient("Hello")
    held = weakref.ref(look_up)
    await model.use(layer).complete("Hi", options=ChatOptions(tools=[look_up]))
    model.requests.clear()
    del look_up
    assert held() is None
