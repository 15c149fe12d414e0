"""A host collects garbage less often and switches threads sooner while it runs, and respects a program's settings."""

import gc
import sys
import weakref

import pytest

from roundel import ChatOptions
from roundel.middleware import Cache, Fallback, Window
from roundel.testing import ScriptedClient
from tests.support.agui import new_host


@pytest.fixture(autouse=True)
def restore_settings():
    thresholds = gc.get_threshold()
    interval = sys.getswitchinterval()
    yield
    gc.set_threshold(*thresholds)
    sys.setswitchinterval(interval)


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


@pytest.mark.parametrize(("own", "while_running"), [(0.005, 0.0005), (0.0001, 0.0001)])
async def test_threads_switch_sooner_only_while_the_host_runs(own, while_running):
    sys.setswitchinterval(own)
    async with new_host().lifespan():
        assert sys.getswitchinterval() == pytest.approx(while_running, abs=2e-6)
    assert sys.getswitchinterval() == pytest.approx(own, abs=2e-6)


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
