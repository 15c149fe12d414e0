"""The console in Chromium, with an impatient user and an unreliable network."""

import asyncio

import pytest
from playwright.async_api import expect

from roundel import ToolContext, as_agent, tool
from roundel.cli.demo.desk import create_desk
from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.hosting.console.driving import answers, button, field, local, opened, repeat_result, say, sign_in
from tests.support.serving import until

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def second_click(target):
    """The latter half of a double click, on what has taken the place of the thing that was meant."""
    await target.dispatch_event("click", {"detail": 2})


async def test_a_double_click_neither_approves_the_next_call_nor_stops_the_run_that_it_sent(page):
    rest = asyncio.Event()
    first, second = (call("refund_order", number=number) for number in (1001, 1002))
    model = ScriptedClient(["Wait. ", rest, first], second, repeat_result)
    async with opened(page, create_desk(model)):
        await say(page, "Refund everything")
        await expect(answers(page)).to_have_text(["Wait."])
        await second_click(page.locator("[aria-label=Stop]"))
        rest.set()
        await button(page, "Approve").click()
        await expect(page.locator(".approval")).to_contain_text("1002")
        await second_click(button(page, "Approve"))
        await button(page, "Refuse").click()
        await expect(page.locator(".tool .badge")).to_have_text(["Done", "Error"])


async def test_asking_twice_to_be_shown_a_run_does_not_double_its_text(page):
    more = asyncio.Event()
    model = ScriptedClient("Hello.", ["One ", more, "two ", asyncio.Event()])
    page.expected.append("409")
    async with opened(page, local(as_agent(model, name="chat"))) as url:
        await say(page, "Hi")
        await expect(button(page, "Regenerate")).to_be_visible()
        thread = page.url.partition("thread=")[2]
        body = {"threadId": thread, "runId": "other", "messages": [{"id": "m", "role": "user", "content": "Count"}]}
        await page.evaluate(
            "([url, body]) => void fetch(url, {method: 'POST', headers: {'content-type': 'application/json'}, "
            "body: JSON.stringify(body)})",
            [f"{url}/agent", body],
        )
        await until(lambda: len(model.requests) == 2)
        await say(page, "Me too")
        await button(page, "Show that run").evaluate("button => [button.click(), button.click()]")
        await expect(answers(page)).to_have_text(["Hello.", "One"])
        more.set()
        await expect(answers(page)).to_have_text(["Hello.", "One two"])
        assert sum(each.endswith("/events") for each in page.requested) == 1


async def test_switching_tenant_in_mid_answer_shows_nothing_of_the_other_and_loses_nothing(page):
    rest = asyncio.Event()
    model = ScriptedClient("Old.", ["For Acme ", rest, "alone."], ["For Globex ", asyncio.Event()])
    async with opened(page, create_desk(model)):
        await say(page, "Acme's question")
        await button(page, "Regenerate").click()
        await expect(answers(page)).to_have_text(["For Acme"])
        await page.reload()
        await expect(answers(page)).to_have_text(["For Acme"])
        await button(page, "Globex").click()
        await expect(page.locator("header .badge")).to_have_text("globex · support")
        await say(page, "Globex's question")
        await expect(answers(page)).to_have_text(["For Globex"])
        rest.set()
        await expect(page.locator(".threads a span")).to_have_text(["Globex's question"])
        await button(page, "Stop").click()
        await expect(page.locator(".assistant .badge")).to_have_text("Stopped")
        await expect(page.locator(".chat, .threads, .inspector").filter(has_text="Acme")).to_have_count(0)
        await button(page, "Acme").click()
        await page.get_by_role("link", name="Acme's question").click()
        await expect(answers(page)).to_have_text(["For Acme alone."])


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

    async with opened(page, slow_to_answer):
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
        await expect(page.locator(".error")).to_contain_text("cannot be reached")
        await button(page, "Go on").click()
        await expect(answers(page).locator("strong")).to_have_text("Back")


async def test_a_thread_that_is_deleted_elsewhere_in_mid_answer_is_shown_as_gone(page):
    page.expected.append("404")
    async with opened(page, local(as_agent(ScriptedClient(["One ", asyncio.Event()]), name="chat"))) as url:
        await say(page, "Count")
        await expect(answers(page)).to_have_text(["One"])
        await page.request.delete(f"{url}/agent/threads/{page.url.partition('thread=')[2]}")
        await expect(page.get_by_text("There is no such conversation")).to_be_visible()
        await expect(button(page, "Go on")).to_be_hidden()


async def test_the_delete_dialog_goes_with_the_caller_whose_title_it_shows(page):
    keys, revoked = ApiKeys({"key": Caller("ada")}), []

    async def auth(request):
        if request.method == "DELETE":
            revoked.append(True)
        return None if revoked else await keys(request)

    host = Host(auth=auth, store=MemoryStore())
    host.map_agui("/agent", as_agent(ScriptedClient("Hello.")))
    host.map_console()
    page.expected.append("401")
    async with opened(page, host):
        await sign_in(page, "key")
        await say(page, "Private")
        await button(page, "Delete Private").click()
        await button(page, "Delete").click()
        await expect(page.get_by_label("API key or token")).to_be_focused()
        await expect(page.locator("body")).not_to_contain_text("Private")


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
        await page.get_by_role("tab", name="State").click()
        await page.locator(".state").get_by_role("button", name="Edit").click()
        await button(page, "Save").click()
        await say(page, "Again")
        await button(page, "Approve").click()
        await expect(answers(page).last).to_have_text(f"Paid {large}")
