"""examples/use-chat in Chromium."""

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.node.examples.desk import open_example

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.timeout(600),  # the first test installs the packages
    pytest.mark.xdist_group("use-chat-example"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def site(tmp_path_factory):
    async with open_example("use-chat", "", tmp_path_factory.mktemp("desk")) as site:
        yield site


async def press(page, name):
    await page.get_by_role("button", name=name).click()


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await press(page, "Send")


async def test_an_answer_streams_through_a_reload_and_has_its_sources(site, page):
    log = page.get_by_role("log")
    page.expected.append("404")  # a new thread
    await page.goto(f"{site.url}/?utm=1")
    site.model.flowing.clear()
    await say(page, "Story")
    await expect(log).to_have_text("StoryOnce")
    await page.reload()
    await expect(log).to_have_text("StoryOnce")
    site.model.flowing.set()
    await expect(log).to_contain_text("that is the end.")
    await expect(log.locator("cite")).to_have_text(["Our history", "Price list"])
    await expect(log.get_by_role("link")).to_have_attribute("href", "https://example.com/history")

    await page.get_by_role("link", name="New conversation").click()
    await expect(log).to_be_empty()
    await page.get_by_role("link", name="Story").click()
    await expect(log.locator("cite")).to_have_count(2)


async def test_an_approval_outlasts_a_reload_and_an_outage_and_its_reply_can_be_stopped(site, page):
    page.expected += ["404", "502"]
    log = page.get_by_role("log")
    await page.goto(site.url)
    await say(page, "Refund order 1002")
    await expect(log).to_contain_text("Allow refund_order?")
    await page.reload()
    await expect(log).to_contain_text("Allow refund_order?")
    await site.stop_roundel()
    await press(page, "Approve")
    await expect(page.get_by_role("alert")).to_contain_text("The desk cannot be reached.")
    await site.start_roundel()
    site.model.flowing.clear()
    await press(page, "Try again")
    await expect(log).to_contain_text("Refunded $80")
    await expect(log).to_contain_text("Noted:")
    await press(page, "Stop")
    await expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    site.model.flowing.set()

    await say(page, "Refund order 1002")
    await press(page, "Refuse")
    await expect(log.locator(".call").last).to_contain_text("Refused")
    await expect(log.get_by_text("Noted: that is all.")).to_have_count(1)
