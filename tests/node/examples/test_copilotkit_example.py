"""examples/copilotkit in Chromium."""

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.node.examples.desk import open_example

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.timeout(600),  # the first test installs the packages
    pytest.mark.xdist_group("copilotkit-example"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def site(tmp_path_factory):
    async with open_example("copilotkit", "/support", tmp_path_factory.mktemp("desk")) as site:
        yield site


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def say(page, text):
    await page.get_by_role("textbox").fill(text)
    await expect(page.locator("[data-copilot-running=true]")).to_have_count(0)
    await page.get_by_test_id("copilot-send-button").click()


async def test_a_slow_answer_is_shown_whole_and_a_reload_keeps_it_and_the_shop(site, page):
    chat = page.get_by_role("main")
    await page.goto(f"{site.url}/?utm=1&shop=Globex")
    await say(page, "Story")
    await expect(chat).to_contain_text("that is the end.")
    await expect(chat.get_by_role("listitem")).to_have_text(["that sold anvils", "and rocket skates"])
    site.model.flowing.clear()
    await say(page, "Find order 1001")
    await expect(chat).to_contain_text("Noted:")
    await page.reload()
    await expect(chat).to_contain_text("laser pointer")
    site.model.flowing.set()
    await expect(chat).to_contain_text("Noted: that is all.")
    await expect(chat).to_contain_text("that is the end.")
    await expect(page.get_by_label("Shop")).to_have_value("Globex")

    await page.get_by_label("Shop").select_option("Acme")
    await page.wait_for_url("**/?shop=Acme&thread=*")
    await say(page, "Find order 1001")
    await expect(chat).to_contain_text("rocket skates, $95")
    await expect(chat).not_to_contain_text("laser pointer")


async def test_the_chat_goes_on_after_an_approved_calls_reply_is_stopped_or_fails(site, page):
    page.expected.append("[CopilotKit]")
    chat = page.get_by_role("main")
    await page.goto(f"{site.url}/?shop=Globex")
    await say(page, "Refund order 1001")
    site.model.flowing.clear()
    await press(page, "Approve")
    await expect(chat).to_contain_text("Noted:")
    await page.get_by_test_id("copilot-send-button").click()  # it is now the stop button
    await say(page, "Refund order 2002")
    site.model.flowing.set()
    site.model.fails_once = True
    await press(page, "Approve")
    await expect(page.get_by_role("alert")).to_contain_text("(error ")
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    await say(page, "Hello")
    await expect(chat).to_contain_text("Hi there.")
    await expect(chat.locator(".call strong")).to_have_text(["Done", "Done"])
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_card_says_only_what_happened(site, page):
    page.expected += ["[CopilotKit]", "ERR_INTERNET_DISCONNECTED", "Failed to fetch"]
    statuses, alert = page.locator(".call strong"), page.get_by_role("alert")
    await page.goto(f"{site.url}/?shop=Globex")
    await say(page, "Refund order 1001")
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    await page.context.set_offline(True)
    await press(page, "Approve")
    await expect(alert).to_be_visible()
    await expect(statuses).to_have_text(["Waiting"])
    await page.context.set_offline(False)

    await site.stop_roundel()
    await press(page, "Approve")
    await expect(alert).to_contain_text("fetch failed")
    await page.reload()
    await expect(alert).to_contain_text("The conversation could not be loaded")
    await site.start_roundel()
    await page.reload()
    await press(page, "Refuse")
    await expect(statuses).to_have_text(["Failed"])
    await say(page, "Find order 9")
    await expect(statuses).to_have_text(["Failed", "Failed"])
    await expect(page.locator(".call").last).to_contain_text("There is no order 9.")
