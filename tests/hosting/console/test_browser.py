"""The console in Chromium."""

import asyncio

import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from roundel import Reasoning, ToolContext, as_agent, tool
from roundel.cli.demo.desk import create_desk
from roundel.hosting import ApiKeys, Caller, Host, Limits
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.hosting.console.driving import (
    MARKUP,
    answers,
    assert_sound,
    button,
    field,
    local,
    opened,
    press,
    repeat_result,
    requests_of,
    say,
    sign_in,
    titles,
)

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def test_a_reload_rejoins_an_answer_and_a_switch_of_caller_shows_nothing_of_the_other(page):
    rest = asyncio.Event()
    model = ScriptedClient("Old.", ["For Acme ", rest, "**alone**."], ["For Globex ", asyncio.Event()])
    callers = {"acme-key": Caller("ada", "acme"), "globex-key": Caller("gus", "globex")}
    host = Host(auth=ApiKeys(callers), store=MemoryStore(), drain_seconds=0)
    host.map_agui("/agent", as_agent(model, name="chat"))
    host.map_console(demo_keys={"Acme": "acme-key", "Globex": "globex-key"}, suggestions=["Acme's question"])
    async with opened(page, host):
        await button(page, "Acme's question").click()
        await button(page, "Regenerate").click()
        await expect(answers(page)).to_have_text(["For Acme"])
        await field(page).fill("An unsent draft")
        await page.reload()
        await expect(answers(page)).to_have_text(["For Acme"])
        await button(page, "Globex").click()
        await expect(page.locator("header .badge")).to_have_text("globex · chat")
        await expect(field(page)).to_have_value("")
        await say(page, "Globex's question")
        await expect(answers(page)).to_have_text(["For Globex"])
        rest.set()
        await expect(titles(page)).to_have_text(["Globex's question"])
        await expect(page.locator("main, .threads").filter(has_text="Acme")).to_have_count(0)
        await button(page, "Acme").click()
        await expect(answers(page)).to_have_text(["For Acme alone."])
        await expect(answers(page).locator("strong")).to_have_text("alone")
        await expect(field(page)).to_have_value("An unsent draft")
        assert len(model.requests) == 3


async def test_markup_stays_text_in_messages_tool_results_and_titles(page):
    @tool(approval=True)
    async def echo(text: str, ctx: ToolContext) -> str:
        """Echo."""
        ctx.state["note"] = text
        return text

    reply = f"**Bold** {MARKUP} [link](javascript:window.ran=1) ![chart](https://images.invalid/a.png)"
    model = ScriptedClient([Reasoning(MARKUP), call("echo", text=MARKUP)], reply)
    requested = requests_of(page)
    async with opened(page, local(as_agent(model, name="echo", description=MARKUP, tools=[echo]))) as url:
        await expect(page.locator(".placeholder p")).to_have_text(MARKUP)
        await say(page, MARKUP)
        await expect(page.locator(".approval dd")).to_have_text(MARKUP)
        await button(page, "Approve").click()
        await button(page, "Inspector").click()
        for _ in ("as streamed", "as stored"):
            await expect(answers(page).locator("strong")).to_have_text("Bold")
            await page.get_by_role("tab", name="State").click()
            places = [".bubble", "h1", ".threads a", ".thoughts", ".tool .gist", ".tool pre >> nth=1", ".state pre"]
            for place in [*map(page.locator, places), answers(page)]:
                await expect(place).to_contain_text(MARKUP)
            await expect(answers(page).locator("a")).to_have_text(["Image: chart"])
            await assert_sound(page)
            await page.reload()
        assert all(each.startswith(url) for each in requested)


async def test_stop_regenerate_edit_and_delete(page):
    model = ScriptedClient(["Half an ", asyncio.Event()], "Second try.", "About pears.")
    async with opened(page, local(as_agent(model, name="chat"))):
        await say(page, "Apples")
        await expect(answers(page)).to_have_text(["Half an"])
        await button(page, "Stop").click()
        await expect(page.locator(".assistant .badge")).to_have_text("Stopped")
        await button(page, "Regenerate").click()
        await expect(answers(page)).to_have_text(["Second try."])
        await button(page, "Edit").click()
        await page.get_by_label("Edit your message").fill("Pears")
        await page.keyboard.press("Enter")
        await expect(answers(page)).to_have_text(["About pears."])
        await expect(page.locator(".bubble")).to_have_text(["Pears"])
        assert [[m.text for m in request.messages] for request in model.requests] == [["Apples"], ["Apples"], ["Pears"]]

        address = page.url
        await button(page, "Delete Pears").click()
        await button(page, "Delete").click()
        await expect(page.get_by_text("Your conversations will be kept here.")).to_be_visible()
        page.expected.append("404")
        await page.goto(address)
        await expect(page.get_by_text("There is no such conversation")).to_be_visible()


async def test_state_progress_subagents_and_events_are_shown_live(page):
    finish = asyncio.Event()

    async def plan(ctx: ToolContext) -> str:
        """Plan."""
        ctx.state.update({"tasks": ["a", "b"], "a/b": 1})
        ctx.publish_state()
        ctx.state["tasks"].insert(1, "between")
        del ctx.state["a/b"]
        ctx.publish_state()
        ctx.progress("Planning hard")
        await finish.wait()
        return "Planned."

    async def peek(ctx: ToolContext) -> str:
        """Peek."""
        return f"Tasks: {ctx.state['tasks'][0]}"

    helper = as_agent(ScriptedClient("Inner words."), name="helper", description="Helps.")
    model = ScriptedClient(call("plan"), call("helper", task="Help"), "Done.", call("peek"), repeat_result)
    async with opened(page, local(as_agent(model, name="lead", tools=[plan, peek, helper.as_tool()]))):
        await button(page, "Inspector").click()
        await page.get_by_role("tab", name="State").click()
        await say(page, "Go")
        await expect(page.locator(".tool .gist")).to_have_text("Planning hard")
        await expect(page.locator(".state pre")).to_have_text('{ "tasks": [ "a", "between", "b" ] }')
        finish.set()
        await expect(answers(page)).to_have_text(["Done."])
        await expect(page.locator(".tool .markdown")).to_have_text("Inner words.")

        await page.locator(".state").get_by_role("button", name="Edit").click()
        await page.get_by_label("State as JSON").fill('{"tasks": ["mine"]}')
        await button(page, "Save").click()
        await say(page, "Look")
        await expect(answers(page).last).to_have_text("Tasks: mine")

        await page.get_by_role("tab", name="State").press("ArrowLeft")
        await page.locator(".events summary", has_text="STATE_DELTA").click()
        await expect(page.locator(".events details[open] pre")).to_contain_text('"path": "/tasks/1"')
        await expect(page.locator(".usage").first).to_contain_text("Output2")


async def test_a_failed_run_can_be_tried_again_and_a_refused_message_is_given_back(page):
    model = ScriptedClient(["Broken ", RuntimeError()], RuntimeError(), "Mended.")
    async with opened(page, local(as_agent(model, name="chat"), limits=Limits(body_bytes=1000))):
        await say(page, "Hello")
        await expect(page.locator(".error")).to_contain_text("(error ")
        await button(page, "Try again").click()
        await button(page, "Inspector").click()
        await expect(page.locator("[data-outcome=error]")).to_have_count(2)
        await page.reload()
        await button(page, "Try again").click()
        await expect(answers(page)).to_have_text(["Mended."])
        page.expected.append("413")
        await say(page, "long " * 300)
        await expect(page.locator(".error")).to_contain_text("larger than 1,000 bytes")
        await expect(field(page)).to_have_value(("long " * 300).strip())
        await expect(page.locator(".bubble")).to_have_text(["Hello"])


async def test_streamed_words_show_while_markdown_is_one_request_at_a_time(page):
    gates, release = [asyncio.Event() for _ in range(10)], asyncio.Event()
    model = ScriptedClient([piece for index, gate in enumerate(gates) for piece in (gate, f"*w{index}* ")])
    host = local(as_agent(model, name="chat"))

    async def slow_markdown(scope, receive, send):
        if scope.get("path", "").endswith("/api/markdown"):
            await release.wait()
        await host(scope, receive, send)

    requested = requests_of(page)
    async with opened(page, host, through=slow_markdown):
        await say(page, "Talk")
        for index, gate in enumerate(gates):
            gate.set()
            await expect(answers(page)).to_contain_text(f"*w{index}*")
        release.set()
        await expect(answers(page).locator("em")).to_have_count(10)
        assert sum(url.endswith("/api/markdown") for url in requested) == 2


async def test_keys_and_the_agent_picker_work_under_a_prefix_in_fastapi(page):
    callers = {"boss-key": Caller("boss", scopes=["admin"]), "clerk-key": Caller("clerk")}
    host = Host(auth=ApiKeys(callers), store=MemoryStore())
    host.agent("help")(lambda: as_agent(ScriptedClient("Helping.")))
    only_admins = host.agent("pay roll", authorize=lambda ctx: "admin" in ctx.caller.scopes)
    only_admins(lambda: as_agent(ScriptedClient("Paying.")))
    host.map_agui("/agents/{agent}", select=lambda ctx: ctx.request.path_params["agent"])
    host.map_console("/tools/console")
    app = FastAPI()
    app.mount("/ai/v1", host)
    page.expected.append("401")
    requested = requests_of(page)
    async with opened(page, host, "/ai/v1/tools/console", through=app):
        await sign_in(page, "wrong")
        await expect(page.get_by_role("alert")).to_have_text("That key or token was not accepted.")
        await sign_in(page, "boss-key")
        await button(page, "Agent: help").press("ArrowDown")
        await page.keyboard.press("ArrowDown")
        await expect(page.get_by_role("menuitemradio", name="pay roll")).to_be_focused()
        await expect(field(page)).to_have_attribute("placeholder", "Message help")
        await page.keyboard.press("Enter")
        await say(page, "Pay")
        await expect(answers(page)).to_have_text(["Paying."])
        await page.reload()
        await expect(answers(page)).to_have_text(["Paying."])
        assert "boss-key" not in str([page.url, requested, await page.context.storage_state()])

        await field(page).fill("Unsent")
        await button(page, "New conversation").click()
        await button(page, "Sign out").click()
        assert await page.evaluate("JSON.stringify(sessionStorage)") == "{}"
        history = await (await page.context.new_cdp_session(page)).send("Page.getNavigationHistory")
        assert {entry["title"] for entry in history["entries"][1:]} == {"Roundel"}
        await sign_in(page, "clerk-key")
        await expect(page.locator("header .badge")).to_have_text("help")
        await expect(page.locator(".picker")).to_have_count(0)


async def test_a_narrow_screen_works_by_keyboard_and_never_scrolls_sideways(phone):
    page = phone
    wide = "x" * 300
    async with opened(page, local(as_agent(ScriptedClient(f"{wide}\n\n```\n{wide}\n```\n\n|a|\n|-:|\n|{wide}|")))):
        await expect(field(page)).to_be_focused()
        await page.keyboard.insert_text(wide)
        await page.keyboard.press("Enter")
        await expect(page.locator("td")).to_have_css("text-align", "right")
        await expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 29)")
        for name, panel in [("Menu", ".sidebar"), ("Inspector", ".inspector")]:
            await expect(page.locator(panel)).to_be_hidden()
            await button(page, name).press("Enter")
            await expect(page.locator(f"{panel} :focus")).to_be_visible()
            await page.keyboard.press("Escape")
            await expect(button(page, name)).to_be_focused()


async def test_the_demos_switch_leaves_the_keyboard_a_place(page):
    async with opened(page, create_desk(ScriptedClient())):
        await press(page, "Acme supervisor")
        await expect(page.locator("h1")).to_have_text("Inbox")
        await expect(button(page, "Acme supervisor")).to_be_focused()
        await page.set_viewport_size({"width": 340, "height": 640})
        await press(page, "Menu")
        await press(page, "Globex supervisor")
        await expect(page.locator(".account")).to_contain_text("globex")
        await expect(button(page, "Menu")).to_be_focused()


async def test_a_selection_in_a_streaming_answer_stays_and_its_addresses_and_tasks_are_rendered(page):
    rest = asyncio.Event()
    model = ScriptedClient(["Keep **this** part. ", rest, "See https://acme.example/a_b.\n\n- [x] Packed\n- [ ] Sent"])
    async with opened(page, local(as_agent(model, name="chat"))):
        await say(page, "Talk")
        await answers(page).locator("strong").dblclick()
        async with page.expect_response("**/api/markdown"):
            rest.set()
        await expect(answers(page)).to_contain_text("Sent")
        await expect(button(page, "Regenerate")).to_be_visible()
        assert await page.evaluate("String(getSelection())") == "this"
        await field(page).click()
        await expect(answers(page).get_by_role("link")).to_have_attribute("href", "https://acme.example/a_b")
        await expect(answers(page).get_by_role("checkbox", checked=True)).to_have_count(1)
        await expect(answers(page).get_by_role("checkbox")).to_have_count(2)
