"""The conversations. Each is written once, and knows neither its kind of agent nor its way in."""

from contextlib import suppress

import pytest

from tests.conversation_suite.drivers import RefusedError

SCENARIOS = []


def scenario(*, guarded="nowhere"):
    def register(function):
        function.guarded = guarded
        SCENARIOS.append(function)
        return function

    return register


async def goes_on(chat):
    """The next turn works, and runs nothing from before."""
    ran = list(chat.log.ran)
    reply = await chat.say("say:goodbye")
    assert reply.status == "finished", reply.raw
    assert reply.text.endswith("Well, goodbye")
    assert chat.log.ran == ran


@scenario()
async def tools(chat):
    reply = await chat.say("look_up:7")
    assert reply.status == "finished", reply.raw
    assert reply.text.count("Well, found 7") == 1
    assert chat.log.ran == ["look_up 7"]
    assert "Well, found 7" in repr(await chat.driver.read())
    calls_before = len(chat.log.calls)
    await goes_on(chat)
    assert "Well, found 7" in chat.sent(since=calls_before)
    said = [message.text for message in (await chat.driver.thread.read()).messages if message.role == "user"]
    assert said == ["look_up:7", "say:goodbye"]


@scenario()
async def approval(chat):
    paused = await chat.say("refund:7")
    assert paused.status == "paused", paused.raw
    assert chat.log.ran == []
    [question] = paused.approvals
    reply = await chat.answer(question, approved=True)
    assert reply.status == "finished", reply.raw
    assert reply.text.count("Well, refunded 7") == 1
    with suppress(RefusedError):
        await chat.answer(question, approved=True)
    assert chat.log.ran == ["refund 7"]

    [question] = (await chat.say("refund:8")).approvals
    reply = await chat.answer(question, approved=False)
    assert reply.status == "finished", reply.raw
    assert chat.log.ran == ["refund 7"]
    assert not (await chat.driver.thread.read()).approvals


@scenario()
async def stop(chat):
    await chat.start_hanging()
    await chat.driver.cancel()
    reply = await chat.driver.finish()
    assert reply.status == "stopped", reply.raw
    await chat.log.was_hung_up_on.wait()
    await goes_on(chat)
    assert await chat.run_statuses() == ["cancelled", "finished"]


async def is_gone(chat):
    assert await chat.driver.read() is None
    assert await chat.driver.thread.read() is None
    assert await chat.titles() == []
    assert await chat.run_statuses() == []
    with pytest.raises(RefusedError):
        await chat.say("say:hello")


@scenario()
async def deletion_while_paused(chat):
    chat.never_kept.append(chat.word)
    [question] = (await chat.say(f"refund:{chat.word}")).approvals
    await chat.driver.delete()
    with pytest.raises(RefusedError):
        await chat.answer(question, approved=True)
    assert chat.log.ran == []
    await is_gone(chat)


@scenario()
async def deletion_while_running(chat):
    chat.never_kept.append(chat.word)
    await chat.start_hanging()
    await chat.driver.delete()
    reply = await chat.driver.finish()
    assert reply.status in ("stopped", "failed"), reply.raw
    await chat.log.was_hung_up_on.wait()
    await is_gone(chat)
