"""Branches, the list of threads, and long threads in the console."""

import pytest
from playwright.async_api import expect

from roundel import as_agent
from roundel.hosting import ApiKeys, Caller
from roundel.testing import ScriptedClient
from tests.hosting.console.driving import (
    MARKUP,
    answers,
    bubbles,
    button,
    echo,
    local,
    opened,
    press,
    sign_in,
    talk,
    titles,
)

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def test_the_turns_that_a_regeneration_left_are_one_key_away_and_a_blank_edit_is_not_sent(phone):
    page = phone
    model = ScriptedClient(echo, echo, echo, "Another.", echo)
    versions = page.get_by_role("group", name="Versions")
    async with opened(page, local(as_agent(model, name="chat"))):
        for text in ("one", MARKUP, "three"):
            await talk(page, text)
        await button(page, "Regenerate").first.press("Enter")
        await expect(answers(page)).to_have_text(["Another."])
        await expect(versions).to_have_text("2 / 2")
        await press(page, "Earlier version")
        await expect(bubbles(page)).to_have_text(["one", MARKUP, "three"])
        await expect(button(page, "Earlier version")).to_be_focused()

        await button(page, "Edit").last.press("Enter")
        await page.get_by_label("Edit your message").fill("  ")
        await page.keyboard.press("Enter")
        await expect(button(page, "Save and send")).to_be_disabled()
        await page.keyboard.insert_text("four")
        await page.keyboard.press("Enter")
        await expect(answers(page).last).to_have_text("About four")
        await page.reload()
        await expect(versions).to_have_text(["1 / 2", "2 / 2"])
        await button(page, "Later version").first.press("Enter")
        await expect(answers(page)).to_have_text(["Another."])
        assert len(model.requests) == 5


async def test_the_list_keeps_its_older_rows_and_threads_are_searched_and_renamed(page):
    ada = Caller("ada")
    host = local(as_agent(ScriptedClient(otherwise=echo), name="chat"), auth=ApiKeys({"key": ada}))
    async with opened(page, host):
        for number in range(55):
            await host.thread("chat", f"t{number}", owner=ada).run(f"Topic n{number}")
        await sign_in(page, "key")
        await expect(titles(page)).to_have_count(50)
        await press(page, "Show older")
        await page.get_by_title("Topic n1", exact=True).press("Enter")
        await press(page, "Delete Topic n30")
        await press(page, "Delete")
        await expect(titles(page)).to_have_count(54)

        await press(page, "Rename")
        await page.keyboard.insert_text(MARKUP)
        await page.keyboard.press("Enter")
        await expect(page.locator("h1")).to_have_text(MARKUP)
        await expect(button(page, "Rename")).to_be_focused()
        await expect(titles(page).filter(has_text=MARKUP)).to_have_count(1)
        await talk(page, "Zebras")
        await expect(titles(page).first).to_have_text(MARKUP)
        await expect(titles(page)).to_have_count(54)

        search = page.get_by_label("Search your conversations")
        await search.fill("zebra")
        await expect(titles(page)).to_have_text([MARKUP])
        await search.fill('"giraffe* OR')
        await expect(page.get_by_text("No conversation has these words.")).to_be_visible()
        await page.goto(page.url.replace("thread=t1", "thread=t0"))
        await expect(page.locator("h1")).to_have_text("Topic n0")


async def test_a_long_thread_comes_by_pages_that_stay_when_it_goes_on(phone):
    page, ada = phone, Caller("ada")
    host = local(as_agent(ScriptedClient(otherwise=echo), name="chat"), auth=ApiKeys({"key": ada}))
    async with opened(page, host, "/#thread=long"):
        for number in range(60):
            await host.thread("chat", "long", owner=ada).run(f"n{number}")
        await sign_in(page, "key")
        await expect(bubbles(page)).to_have_count(25)
        await expect(answers(page).last.locator("p")).to_be_in_viewport()
        await page.locator(".scroller").evaluate("element => element.scrollTo(0, 0)")
        await expect(bubbles(page)).to_have_count(50)
        await expect(answers(page).first.locator("p")).to_be_attached()
        await expect(bubbles(page).filter(has_text="n35")).to_be_in_viewport()
        async with page.expect_response("**/threads/long?limit=50"):
            await talk(page, "n60")
        await page.locator(".scroller").evaluate("element => element.scrollTo(0, 0)")
        await expect(bubbles(page)).to_have_text([f"n{number}" for number in range(61)])
        await expect(button(page, "Show earlier messages")).to_have_count(0)

        await button(page, "Regenerate").nth(20).press("Enter")
        await expect(bubbles(page)).to_have_count(21)
        await press(page, "Earlier version")
        await expect(page.get_by_role("group", name="Versions")).to_have_text("1 / 2")
        await expect(button(page, "Earlier version")).to_be_focused()
        await expect(button(page, "Earlier version")).to_be_in_viewport()
