"""The console on a thread that the application writes to as well."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from roundel import Event, as_agent
from roundel.errors import ProviderError
from roundel.testing import ScriptedClient
from tests.hosting.console.driving import answers, button, local, opened, say

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def the_thread(host):
    [row] = [row async for row in host.threads.list()]
    return host.thread("chat", row.id, owner=row.owner)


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
        await page.reload()
        await expect(answers(page)).to_have_text(["Hello.", "It has"])
        await page.locator(".thread-event summary").click()
        await expect(page.locator(".thread-event code")).to_have_text(["parcel_shipped"])
        await expect(page.locator(".thread-event pre")).to_contain_text('"note": "<b>1001</b>"')

        go_on.set()
        await expect(button(page, "Send")).to_be_visible()
        await expect(answers(page)).to_have_text(["Hello.", "It has shipped."])
        await expect(page.locator(".assistant").last.get_by_role("button")).to_have_accessible_name("Copy")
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
        await page.reload()
        await button(page, "Go on").click()
        await expect(answers(page)).to_have_text(["Hello.", "It has shipped."])


async def test_a_snapshot_at_the_start_of_a_run_shows_the_turns_that_were_missed(page):
    model = ScriptedClient("Hello.", "It has shipped.", ["You are ", asyncio.Event()])
    host = local(as_agent(model, name="chat"))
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
