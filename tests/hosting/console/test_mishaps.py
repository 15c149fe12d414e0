"""The console in Chromium, with an impatient user and an unreliable network."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from roundel import Message, Response, ToolContext, as_agent, tool
from roundel.chat.updates import Notice
from roundel.errors import ProviderAuthError, ProviderConnectionError, ProviderError, ProviderTimeoutError
from roundel.testing import ScriptedClient, call
from tests.hosting.console.driving import (
    MARKUP,
    answers,
    bubbles,
    button,
    echo,
    field,
    local,
    notes,
    opened,
    press,
    repeat_result,
    say,
    talk,
    the_thread,
)
from tests.support.serving import until

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def second_click(target):
    """The latter half of a double click, on what has taken the place of the thing that was meant."""
    await target.dispatch_event("click", {"detail": 2})


async def test_a_double_click_neither_approves_the_next_call_nor_stops_the_run_that_it_sent(page):
    @tool(approval=True)
    async def refund(number: int) -> str:
        """Refund."""
        return "Refunded."

    rest = asyncio.Event()
    first, second = (call("refund", number=number) for number in (1001, 1002))
    model = ScriptedClient(["Wait. ", rest, first], second, repeat_result)
    async with opened(page, local(as_agent(model, name="chat", tools=[refund]))):
        await say(page, "Refund everything")
        await expect(answers(page)).to_have_text(["Wait."])
        await second_click(page.locator("[aria-label=Stop]"))
        rest.set()
        await button(page, "Approve").click()
        await expect(page.locator(".approval")).to_contain_text("1002")
        await second_click(button(page, "Approve"))
        await button(page, "Refuse").click()
        await expect(page.locator(".tool .badge")).to_have_text(["Done", "Refused"])


async def test_a_message_is_sent_once_and_listed_if_the_user_moves_on_before_the_host_takes_it(page):
    arrived, take = asyncio.Event(), asyncio.Event()
    model = ScriptedClient("Hello.")
    host = local(as_agent(model, name="chat"))

    async def slow_to_answer(scope, receive, send):
        async def send_later(message):
            arrived.set()
            await take.wait()
            await send(message)

        await host(scope, receive, send_later if scope.get("path") == "/agent" else send)

    async with opened(page, host, through=slow_to_answer):
        await say(page, "Hi")
        await until(lambda: arrived.is_set() and model.requests)
        await button(page, "New conversation").click()
        take.set()
        await expect(page.locator(".threads a span")).to_have_text(["Hi"])
        await page.reload()
        await expect(field(page)).to_have_value("")


async def test_what_failed_while_the_server_was_away_works_once_it_is_back(page):
    model = ScriptedClient(RuntimeError(), "**Back**")
    page.expected.append("ERR_FAILED")
    async with opened(page, local(as_agent(model, name="chat"))):
        await say(page, "Hello")
        await expect(button(page, "Try again")).to_be_visible()
        for path in ("**/agent", "**/api/markdown"):
            await page.route(path, lambda route: route.abort(), times=1)
        await button(page, "Try again").click()
        await expect(page.locator(".error").first).to_contain_text("cannot be reached")
        await button(page, "Try again").click()
        await expect(answers(page).locator("strong")).to_have_text("Back")


async def test_a_thread_that_is_deleted_elsewhere_in_mid_answer_is_shown_as_gone(page):
    page.expected.append("404")
    async with opened(page, local(as_agent(ScriptedClient(["One ", asyncio.Event()]), name="chat"))) as url:
        await say(page, "Count")
        await expect(answers(page)).to_have_text(["One"])
        await page.request.delete(f"{url}/agent/threads/{page.url.partition('thread=')[2]}")
        await expect(page.get_by_text("There is no such conversation")).to_be_visible()
        await expect(button(page, "Go on")).to_be_hidden()


async def test_a_large_integer_keeps_its_digits_in_an_approval_and_in_edited_state(page):
    large = 2**53 + 1

    @tool(approval=True)
    async def pay(account: int, ctx: ToolContext) -> str:
        """Pay."""
        ctx.state.setdefault("account", account)
        return f"Paid {ctx.state['account']}"

    model = ScriptedClient(call("pay", account=large), "Done.", call("pay", account=1), repeat_result)
    async with opened(page, local(as_agent(model, name="bank", tools=[pay]))):
        await say(page, "Pay")
        await expect(page.locator(".approval dd")).to_have_text(str(large))
        await button(page, "Approve").click()
        await expect(button(page, "Regenerate")).to_be_visible()
        await button(page, "Inspector").click()
        await page.get_by_role("tab", name="State").click()
        await page.locator(".state").get_by_role("button", name="Edit").click()
        await button(page, "Save").click()
        await say(page, "Again")
        await button(page, "Approve").click()
        await expect(answers(page).last).to_have_text(f"Paid {large}")


async def test_each_failure_of_the_model_says_what_it_was_and_text_that_broke_off_stays(phone):
    page = phone
    failures = [ProviderAuthError("401"), ProviderError("500"), ProviderTimeoutError("silent")]
    too_long = Response([Message("assistant", "Most", cut_short="length")], finish_reason="length")
    model = ScriptedClient(*failures, [f"Half {MARKUP} ", ProviderConnectionError("cut")], too_long)
    async with opened(page, local(as_agent(model, name="chat"))):
        await say(page, "Hello")
        for words in ("refused this server's key", "could not answer", "took too long"):
            await expect(page.locator(".error")).to_contain_text(words)
            await press(page, "Try again")
        await expect(page.locator(".error")).to_contain_text("broke off before its answer ended")
        await expect(page.locator(".broken-off")).to_have_text(
            f"Half {MARKUP} This answer broke off, and was not saved"
        )
        await press(page, "Try again")
        await expect(answers(page)).to_have_text(["Most"])
        await expect(page.locator(".assistant .badge")).to_have_text("Cut short: it reached the length limit")
        await expect(page.locator(".error")).to_have_count(0)


async def test_a_silent_model_is_said_to_be_silent_and_can_be_stopped_and_tried_again(page):
    async def retrying(request, emit, call_next):
        emit(Notice("model_retry", "Trying again."))
        return await call_next(request, emit)

    model = ScriptedClient(asyncio.Event(), "At last.")
    async with opened(page, local(as_agent(model, name="chat").use(retrying))):
        await say(page, "Hello")
        await expect(page.locator(".activity")).to_have_text("Trying again.")
        await until(lambda: model.requests)
        await page.evaluate("{ const now = Date.now; Date.now = () => now() + 30_000; }")
        await expect(page.locator(".activity")).to_contain_text("taking longer than usual")
        await press(page, "Stop")
        await press(page, "Go on")
        await expect(answers(page)).to_have_text(["At last."])
        await expect(page.locator(".column")).not_to_contain_text("Trying again.")


async def test_a_send_whose_response_is_lost_is_one_message(phone):
    page = phone
    page.expected += ["ERR_FAILED", "404"]
    model = ScriptedClient(otherwise=echo)

    async def lose_the_response(route):
        await route.fetch()
        await route.abort()

    async with opened(page, local(as_agent(model, name="chat"))):
        await page.route("**/agent", lose_the_response, times=1)
        await say(page, "one")
        await expect(answers(page)).to_have_text(["About one"])
        await expect(page.get_by_role("alert").filter(visible=True)).to_have_count(0)

        await page.route("**/threads/**", lambda route: route.abort())
        await page.route("**/agent", lose_the_response, times=1)
        await say(page, MARKUP)
        await expect(notes(page)).to_contain_text(["may not have arrived"])
        await press(page, "Send again")
        await expect(answers(page)).to_have_text(["About one", f"About {MARKUP}"])
        await expect(bubbles(page)).to_have_text(["one", MARKUP])
        await expect(field(page)).to_have_value("")
        assert len(model.requests) == 2

        await page.unroute("**/threads/**")
        await page.route("**/agent", lose_the_response, times=1)
        await button(page, "Edit").last.press("Enter")
        await page.get_by_label("Edit your message").fill("two")
        await press(page, "Save and send")
        await expect(bubbles(page)).to_have_text(["one", "two"])
        await expect(page.locator(".error")).to_have_count(0)


async def test_a_stalled_send_outlives_a_reload_and_a_follow_up_stays_in_its_conversation(page):
    rest = asyncio.Event()
    page.expected.append("404")
    async with opened(page, local(as_agent(ScriptedClient(["Half ", rest, "done."]), name="chat"))):
        await page.route("**/agent", lambda route: None, times=1)
        await say(page, "First")
        await expect(page.locator(".activity")).to_have_text("Sending…")
        await field(page).fill("A follow-up")
        await page.reload()
        await expect(bubbles(page)).to_have_text(["First"])
        await button(page, "New conversation").click()
        await expect(bubbles(page)).to_have_count(0)
        await expect(field(page)).to_have_value("")
        await page.get_by_role("link", name="First").click()
        await press(page, "Send again")
        await expect(answers(page)).to_have_text(["Half"])
        await expect(bubbles(page)).to_have_text(["First"])
        await expect(field(page)).to_have_value("A follow-up")


async def test_a_message_or_an_edit_that_the_host_fails_to_store_is_given_back(page):
    async def picky(request, emit, call_next):
        if request.messages[-1].text == "Bad":
            raise RuntimeError
        return await call_next(request, emit)

    async with opened(page, local(as_agent(ScriptedClient(otherwise=echo), name="chat").use(picky))):
        await say(page, "Bad")
        await expect(page.locator(".error")).to_be_visible()
        await expect(field(page)).to_have_value("Bad")
        await talk(page, "Good")
        await press(page, "Edit")
        await page.get_by_label("Edit your message").fill("Bad")
        await page.keyboard.press("Enter")
        await expect(page.locator(".error")).to_be_visible()
        await expect(page.get_by_label("Edit your message")).to_have_value("Bad")
        await expect(answers(page)).to_have_text(["About Good"])
        await expect(button(page, "Try again")).to_have_count(0)


async def test_a_message_for_a_busy_thread_is_given_back_and_the_other_turn_is_shown(page):
    more = asyncio.Event()
    model = ScriptedClient("Hello.", ["One ", more, "two."])
    host = local(as_agent(model, name="chat"))
    page.expected.append("409")
    await page.route(re.compile(r"threads/\w+/events"), lambda route: None)
    async with opened(page, host):
        async with page.expect_response("**/branches"):
            await talk(page, "Hi")
        await (await the_thread(host)).start("Count")
        await say(page, "Me too")
        await expect(page.locator(".error")).to_contain_text("was not sent")
        await expect(field(page)).to_have_value("Me too")
        await expect(answers(page)).to_have_text(["Hello.", "One"])
        more.set()
        await expect(answers(page)).to_have_text(["Hello.", "One two."])
        await expect(bubbles(page)).to_have_text(["Hi", "Count"])
