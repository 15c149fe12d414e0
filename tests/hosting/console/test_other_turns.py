"""The console on a thread that the application writes to as well."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from roundel import Event, as_agent, tool
from roundel.errors import ProviderError
from roundel.hosting import ApiKeys, Caller
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.hosting.console.driving import (
    MARKUP,
    answers,
    bubbles,
    button,
    local,
    notes,
    opened,
    say,
    sign_in,
    talk,
    the_thread,
)
from tests.support.serving import until

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def test_an_event_is_shown_as_text_and_is_never_sent_back(page):
    go_on = asyncio.Event()
    model = ScriptedClient("Hello.", ["It has ", go_on, "shipped."], "Welcome.")
    host, sent = local(as_agent(model, name="chat")), []
    page.on(
        "request", lambda request: request.url.endswith("/agent") and sent.extend(request.post_data_json["messages"])
    )
    async with opened(page, host):
        await say(page, "Hi")
        await expect(button(page, "Regenerate")).to_be_visible()
        await (await the_thread(host)).start(Event("parcel_shipped", {"note": "<b>1001</b>"}))
        await expect(answers(page)).to_have_text(["Hello.", "It has"])
        await page.locator(".thread-event summary").click()
        await expect(page.locator(".thread-event code")).to_have_text(["parcel_shipped"])
        await expect(page.locator(".thread-event pre")).to_contain_text('"note": "<b>1001</b>"')

        go_on.set()
        await expect(button(page, "Send")).to_be_visible()
        await expect(answers(page)).to_have_text(["Hello.", "It has shipped."])
        await expect(page.locator(".assistant").last.get_by_label("Copy")).to_be_visible()
        await expect(button(page, "Regenerate")).to_have_count(1)
        await say(page, "Thanks")
        await expect(answers(page).last).to_have_text("Welcome.")
        await expect(page.locator(".bubble")).to_have_text(["Hi", "Thanks"])
    assert [message["content"] for message in sent] == ["Hi", "Thanks"]


async def test_an_event_whose_run_failed_can_be_answered(page):
    host = local(as_agent(ScriptedClient("Hello.", ProviderError("Down."), "It has shipped."), name="chat"))
    async with opened(page, host):
        await say(page, "Hi")
        await expect(button(page, "Regenerate")).to_be_visible()
        with pytest.raises(ProviderError):
            await (await the_thread(host)).run(Event("parcel_shipped"))
        await button(page, "Try again").click()
        await expect(answers(page)).to_have_text(["Hello.", "It has shipped."])


async def test_a_snapshot_at_the_start_of_a_run_shows_the_turns_that_were_missed(page):
    model = ScriptedClient("Hello.", "It has shipped.", ["You are ", asyncio.Event()])
    host = local(as_agent(model, name="chat"))
    await page.route("**/events", lambda route: None)
    async with opened(page, host):
        await say(page, "Hi")
        await expect(button(page, "Regenerate")).to_be_visible()
        thread = await the_thread(host)
        seen = [{"id": each.id, "role": each.role, "content": each.text} for each in (await thread.read()).messages]
        await thread.run(Event("parcel_shipped"))

        async def with_transcript(route):
            """The host sends a snapshot only to a client that shows how far it has come."""
            body = route.request.post_data_json
            await route.continue_(post_data=json.dumps(body | {"messages": [*seen, *body["messages"]]}))

        await page.route("**/agent", with_transcript)
        await say(page, "Thanks")
        await expect(answers(page)).to_have_text(["Hello.", "It has shipped.", "You are"])
        await expect(page.locator(".thread-event code")).to_have_text(["parcel_shipped"])
        await expect(page.locator(".bubble")).to_have_text(["Hi", "Thanks"])


async def test_a_supervisors_decision_and_a_member_of_staffs_words_appear_by_themselves(phone):
    @tool(approver="refunds:approve")
    async def refund() -> str:
        """Refund."""
        return "Refunded."

    page = phone
    sue = Caller("sue", "acme", scopes={"refunds:approve", "roundel:threads:write"})
    model = ScriptedClient(call("refund"), "I have asked.", "It is refunded.", ["Back ", asyncio.Event()])
    host = local(as_agent(model, name="chat", tools=[refund]), auth=ApiKeys({"key": Caller("ada", "acme")}))
    async with opened(page, host):
        await sign_in(page, "key")
        await talk(page, "Refund it")
        await expect(notes(page)).to_contain_text(["This is waiting for a member of staff."])
        await expect(page.locator(".tool .badge")).to_have_text("Waiting")
        await expect(page.locator(".approval")).to_have_count(0)
        approval = await anext(host.approvals.list(by=sue))
        await host.approvals.decide(approval.approve(), by=sue)
        await expect(answers(page)).to_have_text(["I have asked.", "It is refunded."])
        await expect(page.locator(".tool .badge")).to_have_text("Done")
        await expect(notes(page)).to_have_count(0)

        thread = await the_thread(host)
        await thread.take_over(by=sue, name=MARKUP)
        await expect(notes(page)).to_contain_text([f"{MARKUP} joined", f"{MARKUP} from our staff has this"])
        await talk(page, "Hello?")
        await thread.say("Sue here.", by=sue)
        await expect(answers(page).last).to_have_text("Sue here.")
        await expect(page.locator(".author")).to_have_text(f"{MARKUP}Staff")
        await thread.hand_back(by=sue)
        await expect(notes(page).last).to_have_text("The conversation is back with the assistant.")
        await expect(button(page, "Go on")).to_have_count(0)

        await thread.take_over(by=sue)
        await page.route("**/events", lambda route: None)  # so the page does not hear of the next hand-back
        await page.reload()
        await expect(notes(page).last).to_contain_text("has this conversation")
        await thread.hand_back(by=sue)
        await say(page, "And now?")
        await expect(answers(page).last).to_have_text("Back")
        await expect(notes(page).filter(has_text="has this conversation")).to_have_count(0)


async def test_a_run_on_one_worker_is_rejoined_and_stopped_on_another_through_redis(page, redis):
    more, store, rejoins = asyncio.Event(), MemoryStore(), []
    model = ScriptedClient(["One ", more, "two ", asyncio.Event()])
    first = local(as_agent(model, name="chat"), store=store, redis=redis.url)
    second = local(as_agent(ScriptedClient(), name="chat"), store=store, redis=redis.url)

    async def balancer(scope, receive, send):
        """Only the run starts on the first worker, and that connection breaks at the first word."""

        async def send_until_text(message):
            is_cut = b"TEXT_MESSAGE_CONTENT" in message.get("body", b"")
            await send(message | {"more_body": False} if is_cut else message)
            if is_cut:
                raise ConnectionResetError

        rejoins.extend(value for name, value in scope["headers"] if name == b"last-event-id")
        await (first(scope, receive, send_until_text) if scope["path"] == "/agent" else second(scope, receive, send))

    async with first.lifespan(), opened(page, second, through=balancer):
        await say(page, "Count")
        await until(lambda: rejoins)
        more.set()
        # No step has been saved, so these words can only have come through Redis.
        await expect(answers(page)).to_have_text(["One two"])
        await button(page, "Inspector").click()
        await expect(page.locator(".events summary", has_text="RUN_STARTED")).to_have_count(1)
        await page.reload()
        await expect(answers(page)).to_have_text(["One two"])
        await expect(bubbles(page)).to_have_text(["Count"])
        await button(page, "Stop").click()
        await expect(page.locator(".assistant .badge")).to_have_text("Stopped")
