"""The console in Chromium."""

import asyncio
import base64
import re
import time

import jwt
import pytest
from fastapi import FastAPI
from playwright.async_api import expect

from roundel import Reasoning, ToolContext, as_agent, tool
from roundel.cli.demo.desk import SUPERVISORS, create_desk
from roundel.hosting import ApiKeys, Caller, Host, Jwt, Limits
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.hosting.console.driving import answers, button, field, local, opened, repeat_result, say, sign_in
from tests.support.serving import until

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


async def test_the_first_ten_minutes_on_the_demo_desk(page):
    rest = asyncio.Event()
    look_up = call("look_up_order", number=1001)
    model = ScriptedClient(look_up, repeat_result, look_up, repeat_result, call("refund_order", number=1001))
    model.replies += [repeat_result, look_up, ["The first half, ", rest, "and the **second** half."]]
    async with opened(page, create_desk(model)):
        await button(page, "Where is order 1001?").click()
        await expect(answers(page)).to_have_text(["Order 1001 (rocket skates, $95) is on a truck to Phoenix."])
        await expect(page.locator(".threads li")).to_have_count(1)
        await expect(page.locator(".spans .name")).to_have_text(["Model", "look_up_order", "Model"])
        await expect(page.locator(".usage")).to_contain_text("Output11")

        await button(page, "Globex").click()
        await expect(page.get_by_text("Your conversations will be kept here.")).to_be_visible()
        await say(page, "Where is order 1001?")
        await expect(answers(page)).to_have_text(["Order 1001 (laser pointer, $45) is at the depot in Oslo."])

        await say(page, "Refund order 1001")
        await expect(page.locator(".approval")).to_contain_text("refund_ordernumber1001")
        await page.reload()
        await button(page, "Approve").click()
        await expect(answers(page).last).to_have_text("Refunded $45 for order 1001 (laser pointer).")

        await say(page, "Tell me more")
        await expect(answers(page).last).to_have_text("The first half,")
        await field(page).fill("An unsent draft")
        await page.reload()
        await expect(answers(page).last).to_have_text("The first half,")
        await expect(page.locator(".bubble")).to_have_text(
            ["Where is order 1001?", "Refund order 1001", "Tell me more"]
        )
        await expect(page.locator(".tool")).to_have_count(3)
        await expect(field(page)).to_have_value("An unsent draft")
        rest.set()
        await expect(answers(page).last).to_have_text("The first half, and the second half.")
        await expect(answers(page).last.locator("strong")).to_have_text("second")
        await expect(answers(page)).to_have_count(3)
        assert len(model.requests) == 8

        await button(page, "Acme").click()
        await page.get_by_role("link", name="Where is order 1001?").click()
        await expect(answers(page)).to_have_text([re.compile("rocket skates")])
        await expect(field(page)).to_have_value("")


async def test_markup_stays_text_in_messages_tool_results_and_titles(page):
    @tool(approval=True)
    async def echo(text: str, ctx: ToolContext) -> str:
        """Echo."""
        ctx.state["note"] = text
        return text

    reply = f"**Bold** {MARKUP} [link](javascript:window.ran=1) ![chart](https://images.invalid/a.png)"
    model = ScriptedClient([Reasoning(MARKUP), call("echo", text=MARKUP)], reply)
    async with opened(page, local(as_agent(model, name="echo", description=MARKUP, tools=[echo]))) as url:
        await expect(page.locator(".placeholder p")).to_have_text(MARKUP)
        await say(page, MARKUP)
        await expect(page.locator(".approval dd")).to_have_text(MARKUP)
        await button(page, "Approve").click()
        for _ in ("as streamed", "as stored"):
            await expect(answers(page).locator("strong")).to_have_text("Bold")
            await page.get_by_role("tab", name="State").click()
            places = [".bubble", "h1", ".threads a", ".thoughts", ".tool .gist", ".tool pre >> nth=1", ".state pre"]
            for place in [*map(page.locator, places), answers(page)]:
                await expect(place).to_contain_text(MARKUP)
            await expect(answers(page).locator("a")).to_have_text(["Image: chart"])
            await expect(page.locator("#app script, #app img:not(.logo)")).to_have_count(0)
            assert await page.evaluate("window.ran") is None
            await page.reload()
        assert all(each.startswith(url) for each in page.requested)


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


async def test_a_refusal_reaches_the_model_with_its_reason(page):
    model = ScriptedClient(call("refund_order", number=1001), repeat_result)
    async with opened(page, create_desk(model)):
        await say(page, "Refund order 1001")
        await page.get_by_label("Reason for refusing").fill("Too late")
        await button(page, "Refuse").click()
        await expect(answers(page)).to_have_text([re.compile("refused.*Too late")])
        await expect(page.locator(".tool .badge")).to_have_text("Error")


async def test_a_supervisors_decision_appears_in_the_open_page(page):
    model = ScriptedClient(call("refund_order", number=1003), "I have asked.", "It is refunded.")
    host = create_desk(model)
    supervisor = SUPERVISORS["acme-supervisor-key"]
    async with opened(page, host):
        await button(page, "Refund order 1003").click()
        waiting = page.get_by_text("This is waiting for a member of staff.")
        await expect(waiting).to_be_visible()
        await expect(page.get_by_text("The run has ended.")).to_be_attached()
        await expect(page.locator(".approval")).to_have_count(0)
        approval = await anext(host.approvals.list(by=supervisor))
        await host.approvals.decide(approval.approve(), by=supervisor)
        await expect(answers(page)).to_have_text(["I have asked.", "It is refunded."])
        await expect(waiting).to_have_count(0)


async def test_a_workflows_questions_get_typed_answers(page):
    @workflow
    async def order(flow: Flow) -> str:
        count, colours = await flow.ask("How many?", int), await flow.ask("Which colours?", list[str])
        return f"{count + 1} {colours[1]} {await flow.confirm('Go ahead?')}"

    async with opened(page, local(order)):
        await say(page, "Start")
        for question, value in [("How many?", "41"), ("Which colours?", '["red", "blue"]')]:
            await expect(page.locator(".approval")).to_contain_text(question)
            await page.get_by_label("Your answer").fill(value)
            await button(page, "Answer").click()
        await button(page, "Approve").click()
        await expect(answers(page).last).to_have_text("42 blue True")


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


async def test_attachments_reach_the_model_and_one_that_is_too_large_is_refused(page):
    model = ScriptedClient("A dot.")
    async with opened(page, local(as_agent(model, name="eyes"), limits=Limits(body_bytes=10_000))):
        files = [("dot.gif", "image/gif", PIXEL), ("big.txt", "text/plain", b"x" * 9000)]
        await page.locator("input[type=file]").set_input_files(
            [{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files]
        )
        await expect(page.locator(".composer .problem")).to_contain_text("big.txt was not attached")
        await say(page, "What is this?")
        await expect(answers(page)).to_have_text(["A dot."])
        await page.reload()
        await expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 1)
        text, image = model.requests[0].messages[0].parts
        assert (text.text, image.media_type, base64.b64decode(image.data)) == ("What is this?", "image/gif", PIXEL)


async def test_stored_files_and_a_long_result_are_fetched_by_reference(page):
    notes, report = b"<script>window.ran=1</script>" * 1000, "row\n" * 10_000

    async def export():
        return report

    async def downloaded(name):
        async with page.expect_download() as download:
            await page.get_by_role("button", name=name).click()
        file = await download.value
        return file.suggested_filename, (await file.path()).read_bytes()

    model = ScriptedClient(call("export"), "A dot.", "Still a dot.")
    async with opened(page, local(as_agent(model, name="eyes", tools=[export]), limits=Limits(result_length=20_000))):
        files = [("dot.gif", "image/gif", PIXEL + bytes(20_000)), ("notes.html", "text/html", notes)]
        await page.locator("input[type=file]").set_input_files(
            [{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files]
        )
        await expect(page.locator(".composer .chip")).to_have_count(2)
        await say(page, "What is this?")
        await expect(answers(page)).to_have_text(["A dot."])
        await page.reload()
        await expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 1)
        assert await downloaded("notes.html") == ("notes.html", notes)
        await page.locator("details.tool summary").click()
        assert await downloaded("Whole result") == ("result.txt", report.encode())
        await button(page, "Regenerate").click()
        await expect(answers(page)).to_have_text(["Still a dot."])
    assert model.requests[2].messages[0].parts == model.requests[0].messages[0].parts


async def test_a_failed_run_can_be_tried_again_and_a_refused_message_is_given_back(page):
    model = ScriptedClient(["Broken ", RuntimeError()], RuntimeError(), "Mended.")
    async with opened(page, local(as_agent(model, name="chat"), limits=Limits(body_bytes=1000))):
        await say(page, "Hello")
        await expect(page.locator(".error")).to_contain_text("(error ")
        await button(page, "Try again").click()
        await expect(page.locator("[data-outcome=error]")).to_have_count(2)
        await page.reload()
        await button(page, "Go on").click()
        await expect(answers(page)).to_have_text(["Mended."])
        page.expected.append("413")
        await say(page, "long " * 300)
        await expect(page.locator(".error")).to_contain_text("larger than 1,000 bytes")
        await expect(field(page)).to_have_value("long " * 300)
        await expect(page.locator(".bubble")).to_have_text(["Hello"])


async def test_a_stream_that_ends_early_is_rejoined_after_its_last_event(page):
    rest, rejoins = asyncio.Event(), []
    host = local(as_agent(ScriptedClient(["One ", rest, "two."]), name="chat"))

    async def impatient_proxy(scope, receive, send):
        async def send_until_text(message):
            cut = scope.get("path") == "/agent" and b"TEXT_MESSAGE_CONTENT" in message.get("body", b"")
            await send(message | {"more_body": False} if cut else message)
            if cut:
                raise ConnectionResetError

        rejoins.extend(value for name, value in scope.get("headers", ()) if name == b"last-event-id")
        await host(scope, receive, send_until_text)

    async with opened(page, impatient_proxy):
        await say(page, "Count")
        await until(lambda: rejoins)
        await expect(answers(page)).to_have_text(["One"])
        rest.set()
        await expect(answers(page)).to_have_text(["One two."])
        await page.get_by_role("tab", name="Events").click()
        await expect(page.locator(".events summary", has_text="RUN_STARTED")).to_have_count(1)


async def test_streamed_words_show_while_markdown_is_one_request_at_a_time(page):
    gates, release = [asyncio.Event() for _ in range(10)], asyncio.Event()
    model = ScriptedClient([piece for index, gate in enumerate(gates) for piece in (gate, f"*w{index}* ")])
    host = local(as_agent(model, name="chat"))

    async def slow_markdown(scope, receive, send):
        if scope.get("path", "").endswith("/api/markdown"):
            await release.wait()
        await host(scope, receive, send)

    async with opened(page, slow_markdown):
        await say(page, "Talk")
        for index, gate in enumerate(gates):
            gate.set()
            await expect(answers(page)).to_contain_text(f"*w{index}*")
        release.set()
        await expect(answers(page).locator("em")).to_have_count(10)
        assert sum(url.endswith("/api/markdown") for url in page.requested) == 2


async def test_keys_and_the_agent_picker_work_under_a_prefix_in_fastapi(page):
    callers = {"boss-key": Caller("boss", scopes=["admin"]), "clerk-key": Caller("clerk")}
    host = Host(auth=ApiKeys(callers), store=MemoryStore())
    host.agent("help")(lambda: as_agent(ScriptedClient("Helping.")))
    only_admins = host.agent("pay roll", authorize=lambda ctx: "admin" in ctx.caller.scopes)
    only_admins(lambda: as_agent(ScriptedClient("Paying.")))
    host.map_agui("/agents/{agent}", select=lambda ctx: ctx.request.path_params["agent"])
    host.map_console("/tools/console")
    app = FastAPI(lifespan=host.lifespan)
    app.mount("/ai/v1", host)
    page.expected.append("401")
    async with opened(page, app, "/ai/v1/tools/console"):
        await sign_in(page, "wrong")
        await expect(page.get_by_role("alert")).to_have_text("That key or token was not accepted.")
        await sign_in(page, "boss-key")
        await page.get_by_role("combobox").select_option("pay roll")
        await say(page, "Pay")
        await expect(answers(page)).to_have_text(["Paying."])
        await page.reload()
        await expect(answers(page)).to_have_text(["Paying."])
        assert "boss-key" not in str([page.url, page.requested, await page.context.storage_state()])

        await button(page, "Sign out").click()
        assert "boss-key" not in await page.evaluate("JSON.stringify(sessionStorage)")
        await sign_in(page, "clerk-key")
        await expect(page.locator("select option")).to_have_text(["help"])


async def test_a_token_that_stops_working_is_asked_for_again_and_the_message_is_kept(page):
    secret, revoked = "s" * 32, set()
    check = Jwt(secret, issuer="us", audience="desk", algorithms=["HS256"])
    first, second = (
        jwt.encode({"sub": "ada", "iss": "us", "aud": "desk", "exp": time.time() + 3600, "jti": id}, secret)
        for id in "12"
    )

    async def auth(request):
        caller = await check(request)
        return caller if caller and caller.claims["jti"] not in revoked else None

    host = Host(auth=auth, store=MemoryStore())
    host.map_agui("/", as_agent(ScriptedClient("One.", "Two.")))
    host.map_console()
    page.expected.append("401")
    async with opened(page, host):
        await sign_in(page, f"Bearer {first}")
        await say(page, "First")
        await expect(answers(page).locator("p")).to_have_text(["One."])
        await expect(button(page, "Regenerate")).to_be_visible()
        await field(page).fill("Second")
        revoked.add("1")
        await page.keyboard.press("Enter")
        await sign_in(page, second)
        await button(page, "Send").click()
        await expect(answers(page)).to_have_text(["One.", "Two."])


async def test_a_narrow_screen_works_by_keyboard_and_never_scrolls_sideways(page):
    await page.set_viewport_size({"width": 340, "height": 640})
    wide = "x" * 300
    async with opened(page, local(as_agent(ScriptedClient(f"{wide}\n\n```\n{wide}\n```\n\n|a|\n|-:|\n|{wide}|")))):
        await expect(field(page)).to_be_focused()
        await page.keyboard.insert_text(wide)
        await page.keyboard.press("Enter")
        await expect(page.locator("td")).to_have_css("text-align", "right")
        for place in ("html", ".scroller"):
            assert await page.locator(place).evaluate("element => element.scrollWidth <= element.clientWidth")
        for name, panel in [("Menu", ".sidebar"), ("Inspector", ".inspector")]:
            await expect(page.locator(panel)).to_be_hidden()
            await button(page, name).press("Enter")
            await expect(page.locator(f"{panel} :focus")).to_be_visible()
            await page.keyboard.press("Escape")
            await expect(button(page, name)).to_be_focused()
