"""The conversations. Each is written once, and knows neither its kind of agent nor its way in."""

import asyncio
from contextlib import suppress

import pytest

from roundel import ChatOptions, Event, Media, Message, Text, ToolSpec
from roundel.chat.updates import Notice
from roundel.errors import RoundelError
from roundel.hosting import Caller
from tests.conversation_suite.drivers import RefusedError
from tests.conversation_suite.models import SUPERVISOR, UPSTREAM_ERROR

SCENARIOS = []
FROM_CODE = []
WITH_OTHERS = []
"""For the agents whose calls wait in this host. A remote agent's wait in its own."""


def scenario(*, guarded="nowhere", among=SCENARIOS):
    def register(function):
        function.guarded = guarded
        among.append(function)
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


@scenario(among=WITH_OTHERS)
async def supervisor(chat):
    host, owner = chat.driver.site.host, chat.driver.owner
    sue = Caller("sue", owner.tenant, {SUPERVISOR})
    asked = await chat.say("write_off:7")
    assert not asked.approvals, asked.raw
    [waiting] = (await chat.driver.thread.read()).waiting
    await chat.driver.thread.run(resume=[waiting.approve()])
    assert chat.log.ran == []

    runs = await asyncio.gather(*(host.approvals.decide(waiting.approve(), by=sue) for _ in range(2)))
    for run in runs:
        assert (await run.response()).text.count("Well, wrote off 7") == 1
    assert chat.log.ran == ["write_off 7"]
    await shows_outcome_and_goes_on(chat, "Well, wrote off 7")


@scenario(among=WITH_OTHERS)
async def late_result(chat):
    asked = await chat.say("export:7")
    assert not asked.approvals, asked.raw
    [later_id] = chat.log.later_ids
    for result in ("orders.csv", "a second result"):
        run = await chat.driver.site.host.runs.complete(later_id, result)
        assert (await run.response()).text.count("Well, orders.csv") == 1
    assert chat.log.ran == ["export 7"]
    await shows_outcome_and_goes_on(chat, "Well, orders.csv")


async def shows_outcome_and_goes_on(chat, outcome):
    assert not (await chat.driver.thread.read()).waiting
    await goes_on(chat)
    messages = (await chat.driver.thread.read()).messages
    assert sum(outcome in message.text for message in messages if message.role == "assistant") == 1


@scenario(guarded="whole")
async def talk_during_a_pause(chat):
    secret = f"PRIVATE-{chat.word}"
    chat.never_kept.append(secret)
    await chat.say("refund:7")
    for words in (f"yes please, to card {secret}", "something off-topic"):
        paused = await chat.say(words)
        assert paused.status == "paused", paused.raw
    assert chat.log.ran == []
    [question] = paused.approvals
    reply = await chat.answer(question, approved=True)
    assert reply.status == "finished", reply.raw
    assert chat.log.ran == ["refund 7"]
    assert secret not in chat.sent()
    assert "off-topic" not in chat.sent()
    assert "yes please, to card [redacted]" in repr(await chat.driver.thread.read())


@scenario()
async def stop(chat):
    await chat.start_hanging()
    await chat.driver.cancel()
    reply = await chat.driver.finish()
    assert reply.status == "stopped", reply.raw
    await chat.log.was_hung_up_on.wait()
    await goes_on(chat)
    assert await chat.run_statuses() == ["cancelled", "finished"]


@scenario()
async def failure(chat):
    reply = await chat.say("fail:7")
    # An agent's failure as a tool is that call's result, and the agent above goes on.
    status = "finished" if chat.setup.position == "as_tool" else "failed"
    assert reply.status == status, reply.raw
    assert chat.log.ran == ["look_up 7"]
    if chat.driver.hides_errors:
        assert UPSTREAM_ERROR not in repr(reply.raw)
    await goes_on(chat)
    assert UPSTREAM_ERROR not in chat.sent()
    assert await chat.run_statuses() == [status, "finished"]


@scenario(guarded="whole")
async def redacted_input(chat):
    secret = f"PRIVATE-{chat.word}"
    chat.never_kept.append(secret)
    await chat.say(f"fail:7 with my card {secret}")
    reply = await chat.say(f"say:hello to my card {secret}")
    assert reply.status == "finished", reply.raw
    assert "hello to my card [redacted]" in chat.sent()
    assert secret not in chat.sent()
    shown = await chat.shown()
    assert "my card [redacted]" in shown["title"]
    assert [where for where, text in shown.items() if secret in text] == []


@scenario(guarded="whole")
async def stopped_input(chat):
    chat.never_kept.append(f"forbidden-{chat.word}")
    reply = await chat.say(f"say:forbidden-{chat.word}")
    assert reply.status == "failed", reply.raw
    reply = await chat.say("say:off-topic")
    assert reply.text == "I only know about orders."
    assert chat.log.calls == []
    await goes_on(chat)
    assert "forbidden" not in chat.sent()
    assert "off-topic" not in chat.sent()
    shown = await chat.shown()
    assert "off-topic" in shown["thread"]
    assert [where for where, text in shown.items() if "forbidden" in text] == []


async def output_is_redacted(chat):
    secret = f"PRIVATE-{chat.word}"
    chat.never_kept.append(secret)
    reply = await chat.say(f"confide:{chat.word}")
    assert reply.status == "finished", reply.raw
    shown = await chat.shown()
    assert "Well, [redacted]" in shown["read"]
    assert [where for where, text in shown.items() if secret in text] == []
    calls_before = len(chat.log.calls)
    await goes_on(chat)
    # A remote agent's own history is beyond the reach of middleware here.
    assert secret not in chat.sent(since=calls_before, remote=False)


@scenario(guarded="whole")
async def redacted_output(chat):
    await output_is_redacted(chat)


@scenario(guarded="whole")
async def stopped_output(chat):
    # A tool's result is kept whatever fails afterwards. It is the answer that was stopped.
    answer = f"{'I was told: ' if chat.setup.position == 'as_tool' else ''}Well, UNSPEAKABLE-{chat.word}"
    chat.never_kept.append(answer)
    reply = await chat.say(f"blurt:{chat.word}")
    assert reply.status == "failed", reply.raw
    shown = await chat.shown()
    assert [where for where, text in shown.items() if answer in text] == []
    calls_before = len(chat.log.calls)
    await goes_on(chat)
    assert answer not in chat.sent(since=calls_before, remote=False)


@scenario(guarded="part")
async def redaction_around_a_part(chat):
    await output_is_redacted(chat)
    await chat.say("say:hello to my card PRIVATE-number")
    assert "hello to my card [redacted]" in chat.sent(model="Clerk")
    assert "PRIVATE-number" not in chat.sent(model="Clerk")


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


@scenario(among=FROM_CODE)
async def an_approved_call_is_told_to_the_next_turn_if_the_model_then_failed(chat):
    [question] = (await chat.say(f"refund_and_fail:{chat.word}")).approvals
    await chat.answer(question, approved=True)
    assert chat.log.ran == [f"refund {chat.word}"]
    calls_before = len(chat.log.calls)
    await goes_on(chat)
    if chat.setup.kind == "custom":  # its approval names no call, so only its own code knows what ran
        return
    sent = chat.sent(since=calls_before, model=first_model(chat))
    # A remote may fail before it has reported the result.
    assert f"refunded {chat.word}" in sent or (chat.setup.kind.startswith("remote") and "outcome unknown" in sent)


@scenario(among=FROM_CODE)
async def an_approved_call_that_its_turn_answered_needs_no_reminder(chat):
    [question] = (await chat.say("refund:7")).approvals
    await chat.answer(question, approved=True)
    await goes_on(chat)
    assert "already ran" not in chat.sent()


def first_model(chat):
    """The model that must get what the hosted agent is given. A tool is told only its task."""
    return "Boss" if chat.setup.position == "as_tool" else "Clerk"


@scenario(among=FROM_CODE)
async def events_and_attachments(chat):
    picture = Media("image", "image/png", data="cGljdHVyZQ==")
    await chat.driver.thread.run([Event("parcel_shipped"), Message("user", [Text("say:hello"), picture])])
    assert "parcel_shipped" in chat.sent(model=first_model(chat))
    assert picture.data in chat.sent(model=first_model(chat))


@scenario(among=FROM_CODE)
async def instructions_arrive_or_raise(chat):
    kind, position, _ = chat.setup
    run = chat.driver.thread.run("say:hello", options=ChatOptions(instructions="Be brief."))
    takes_options = kind not in ("workflow", "remote_agui", "remote_a2a")
    if position == "in_workflow" or (position not in ("as_tool", "as_client") and not takes_options):
        with pytest.raises(RoundelError, match="would ignore these options of the run: instructions"):
            await run
        return
    await run
    [*_, call] = [call for call in chat.log.calls if call.model == first_model(chat)]
    # With allow_non_chat_agents, the developer has agreed that options are left out.
    is_left_out = position == "as_client" and kind not in ("chat", "codeact")
    assert ("Be brief." in (call.options.instructions or "")) is not is_left_out


@scenario(among=FROM_CODE)
async def a_clients_tools_arrive_or_it_is_told(chat):
    kind, position, _ = chat.setup
    options = ChatOptions(tools=[ToolSpec("locate", "Find the user.", {"type": "object"})])
    run = await chat.driver.thread.start("say:hello", options=options)
    notices = [update.code async for update in run.updates() if isinstance(update, Notice)]
    [*_, call] = [call for call in chat.log.calls if call.model == first_model(chat)]
    is_left_out = position == "as_client" and kind not in ("chat", "codeact")
    if "locate" not in [each.name for each in call.options.tools] and not is_left_out:
        assert "tools_not_offered" in notices
