"""The back office in Chromium."""

import asyncio
import base64
import csv
import json
import re
from decimal import Decimal

import pytest
import pytest_asyncio
from playwright.async_api import expect

from roundel import Media, Message, Text, Usage
from roundel.cli.demo.desk import create_desk
from roundel.errors import RoundelError
from roundel.knowledge import Document
from roundel.sessions.rows import UsageRow
from roundel.testing import ScriptedClient, call
from tests.hosting.console.back_office import (
    ALL_TENANTS,
    APPROVE,
    INSTRUCTIONS,
    KNOWLEDGE,
    READ,
    USAGE,
    WRITE,
    link,
    open_desk,
    rows,
    table_rows,
    token_of,
)
from tests.hosting.console.driving import button, opened, requests_of, say, sign_in

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]

MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"
MID_MARCH_2026 = 1773576000


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def desk():
    async with open_desk() as desk:
        yield desk


@pytest.fixture
def shop(desk):
    return desk.new_shop()


def messages(page):
    return page.get_by_role("region", name="Messages")


def screens(page):
    return page.locator(".sidebar a[href^='#office=']")


async def hurry(page):
    """What would be read again after four seconds is read after a fifth of one."""
    await page.add_init_script(
        "const wait = setTimeout; window.setTimeout = (work, ms) => wait(work, ms === 4000 ? 200 : ms);"
    )


def spans(page):
    return page.locator(".span > summary")


async def test_a_supervisor_decides_beside_the_conversation_and_sees_who_decided_what(page, shop):
    await shop.thread("t1").run("refund skates")
    await shop.thread("t2", "bob").run("refund anvil")
    await shop.desk.new_shop().thread().run("refund another shop's")
    await shop.enter(page, "inbox")
    await expect(rows(page)).to_have_text([re.compile("anvil.*bob · support"), re.compile("skates.*ada · support")])
    await expect(link(page, "Inbox")).to_contain_text("2")

    await rows(page).last.click()
    await expect(messages(page)).to_contain_text("refund skates")
    await button(page, "Approve").click()
    await expect(page.locator(".pinned")).to_contain_text("Approved by sue")
    await expect(messages(page)).to_contain_text("I have the outcome.")
    await expect(link(page, "Inbox")).to_contain_text("1")

    await rows(page).click()
    await page.get_by_label("Reason for refusing").fill("It was used.")
    await page.keyboard.press("Enter")
    await expect(page.locator(".pinned")).to_contain_text("Reason: It was used.")
    await button(page, "Decided").click()
    await expect(rows(page)).to_have_text([re.compile("anvil.*Refused by sue"), re.compile("skates.*Approved by sue")])
    assert shop.paid == ["skates"]


async def test_a_decision_that_comes_second_is_told_so(page, shop):
    await shop.thread().run("refund skates")
    await shop.enter(page, "inbox")
    await rows(page).click()
    colleague = shop.caller("sam", APPROVE)
    approval = await anext(shop.desk.host.approvals.list(by=colleague))

    async def be_quicker(route):
        await shop.desk.host.approvals.decide(approval.refuse(), by=colleague)
        await route.continue_()

    await page.route("**/decision*", be_quicker)
    page.expected.append("409")
    await button(page, "Approve").click()
    await expect(page.locator(".pinned")).to_contain_text("sam has already decided this otherwise.")
    await expect(page.locator(".pinned")).to_contain_text("Refused by sam")
    assert shop.paid == []


async def test_a_reason_outlasts_a_reload_and_a_decision_shows_after_a_lost_connection(page, shop):
    await shop.thread().run("refund account \u202e4321")
    await hurry(page)
    await shop.enter(page, "inbox", [APPROVE])
    await expect(rows(page)).to_contain_text("account <U+202E>4321")
    await rows(page).click()
    await expect(page.locator(".call dd")).to_have_text("account <U+202E>4321")
    await page.get_by_label("Reason for refusing").fill("It is not theirs.")
    await page.reload()
    await expect(page.get_by_label("Reason for refusing")).to_have_value("It is not theirs.")

    is_reachable = False

    async def read_entry(route):
        await (route.continue_() if is_reachable else route.abort())

    page.expected.append("ERR_FAILED")
    await page.route(re.compile(r"/approvals/\w+\??$"), read_entry)
    await button(page, "Refuse").click()
    await expect(rows(page)).to_have_count(0)
    await expect(page.locator(".pinned")).to_contain_text("This may be out of date.")
    is_reachable = True
    await expect(page.locator(".pinned")).to_contain_text("Reason: It is not theirs.")


async def test_a_declined_question_is_no_failure_and_leaves_the_screen_when_its_user_is_erased(page, shop):
    await shop.thread(agent="packing").run("Order 7")
    await hurry(page)
    await shop.enter(page, "inbox")
    await rows(page).click()
    await button(page, "Decline").click()
    await expect(messages(page)).to_contain_text("The workflow stopped here")
    await button(page, "Traces").click()
    await expect(page.locator(".run-card > summary .badge").first).to_have_text("Declined")
    await button(page, "Messages").click()

    page.expected.append("404")
    await shop.desk.host.erase(tenant=shop.tenant, user="ada")
    await expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    await expect(page.get_by_text("How many boxes?")).to_have_count(0)


async def test_an_open_trace_follows_its_run_out_of_the_list(page, shop):
    shop.desk.go_on = asyncio.Event()
    await shop.thread().start("slowly", run_id="..")
    await hurry(page)
    await shop.enter(page, "runs&status=running")
    await rows(page).click()
    await expect(page.get_by_text("Its steps are stored when it ends.")).to_be_visible()
    shop.desk.go_on.set()
    await expect(spans(page)).to_have_count(1)

    await button(page, "All").click()
    await rows(page).click()
    await spans(page).click()
    await expect(page.get_by_text(INSTRUCTIONS)).to_be_visible()
    page.expected.append("404")
    await shop.desk.host.erase(tenant=shop.tenant, user="ada")
    await expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    await expect(spans(page)).to_have_count(0)


async def test_a_take_over_says_that_it_waits_for_the_live_run(page, shop):
    shop.desk.go_on = asyncio.Event()
    await shop.thread().start("slowly")
    await shop.enter(page, "conversations")
    await rows(page).click()
    await button(page, "Take over").click()
    await expect(page.locator(".take-over")).to_contain_text("Waiting for the turn that is under way")
    shop.desk.go_on.set()
    await expect(page.get_by_label("Reply")).to_be_focused()
    await expect(page.locator(".take-over")).not_to_contain_text("Waiting")
    await expect(messages(page)).to_contain_text("The first half, and the second.")


async def test_a_person_takes_over_replies_once_and_hands_back(page, shop):
    thread = shop.thread()
    await thread.run("escalate They are upset.")
    await shop.enter(page, "inbox")
    await link(page, "They are upset.").click()
    await page.get_by_label("Your name").fill("Sue Smith")
    await button(page, "Take over").click()
    await expect(page.get_by_label("Reply")).to_be_focused()
    await expect(rows(page)).to_have_count(0)

    await page.keyboard.type("Sue here.")
    await page.reload()
    await expect(page.get_by_label("Reply")).to_have_value("Sue here.")

    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    await page.route("**/say*", lose_the_answer, times=1)
    page.expected.append("ERR_FAILED")
    await page.get_by_label("Reply").press("Enter")
    await expect(page.locator(".take-over")).to_contain_text("cannot be reached")
    await page.get_by_label("Reply").press("Enter")
    await expect(page.get_by_label("Reply")).to_have_value("")

    await thread.run("Thank you, Sue!")
    await expect(messages(page)).to_contain_text("Thank you, Sue!")
    await button(page, "Hand back").click()
    await expect(page.get_by_text("The agent has this conversation.")).to_be_visible()
    said = [
        (message.author, message.text) for message in (await thread.read()).messages if message.author == "Sue Smith"
    ]
    assert said == [("Sue Smith", "Sue here.")]


async def test_a_conversation_is_found_and_followed_live_until_it_is_deleted(page, shop):
    receipt = "One hammock.\n" * 2000  # long enough to be stored apart, and fetched
    attached = Media("document", "text/plain", base64.b64encode(receipt.encode()).decode(), name="receipt.txt")
    await shop.thread("t1").run(Message("user", [Text("Where is my hammock?"), attached]))
    await shop.thread("t2", "bob").run("Where is my kite?")
    await shop.enter(page, "conversations")
    await expect(rows(page)).to_have_count(2)
    await page.get_by_label("Search all conversations").fill("hammock")
    await expect(rows(page)).to_have_text([re.compile("hammock")])
    await rows(page).click()
    await expect(messages(page)).to_contain_text("You said: Where is my hammock?")
    async with page.expect_download() as downloading:
        await button(page, "receipt.txt").click()
    assert (await (await downloading.value).path()).read_text() == receipt

    shop.desk.go_on = asyncio.Event()
    run = await shop.thread("t1").start("slowly")
    await expect(messages(page)).to_contain_text("The first half,")
    shop.desk.go_on.set()
    await run.response()
    await expect(messages(page).locator(".assistant").last).to_have_text("The first half, and the second.")
    await shop.thread("t1").run("cancel it")
    await expect(messages(page).locator(".tool .badge")).to_have_text("Waiting")

    await shop.thread("t1").take_over(by=shop.caller("sam", WRITE), name="Sam")
    await expect(page.get_by_text("Sam has this conversation.")).to_be_visible()
    await expect(page.get_by_label("Reply")).to_have_count(0)

    page.expected.append("404")
    await shop.thread("t1").delete()
    await expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    await expect(page.get_by_text("You said")).to_have_count(0)


async def test_a_trace_has_the_exact_prompt_a_failed_tool_and_a_failed_runs_tokens(page, shop):
    await shop.thread().run("stumble No such order.")
    with pytest.raises(RoundelError):
        await shop.thread().run("crash")
    await shop.enter(page, "runs")
    await rows(page).last.click()
    await expect(spans(page)).to_have_text(
        [re.compile("scripted"), re.compile("stumbleFailed"), re.compile("scripted")]
    )
    await spans(page).last.click()
    await expect(page.locator(".prompt-message pre")).to_have_text(
        [
            INSTRUCTIONS,
            "stumble No such order.",
            'stumble {"note":"No such order."}',
            re.compile("No such order."),
            "Something went wrong.",
        ]
    )
    async with page.expect_download() as downloading:
        await button(page, "Download the prompt").click()
    prompt = json.loads((await (await downloading.value).path()).read_text())
    assert [tool["name"] for tool in prompt["tools"]] == ["refund", "cancel", "escalate", "stumble"]

    await button(page, "Failed").click()
    await expect(rows(page)).to_have_count(1)
    await rows(page).click()
    await expect(spans(page)).to_have_text([re.compile("scriptedFailed")])
    await expect(page.locator(".trace > .facts")).to_contain_text(re.compile(r"Tokens inabout [1-9].*Cost\$"))
    await link(page, "Conversation").last.click()
    await expect(messages(page)).to_contain_text("The last run failed. The model could not answer.")


async def test_a_workflows_question_is_answered_and_its_trace_has_parallel_steps_and_no_model(page, shop):
    await shop.thread(agent="packing").run("Order 7")
    await shop.enter(page, "inbox")
    await link(page, "How many boxes?").click()
    await button(page, "Traces").click()
    await expect(spans(page).filter(has_text=re.compile("weigh|label"))).to_have_count(2)
    await expect(page.locator(".span.is-model")).to_have_count(0)
    first, second = [await page.locator(".span-bar").nth(index).bounding_box() for index in (0, 1)]
    assert second["x"] < first["x"] + first["width"]

    await button(page, "Messages").click()
    await page.locator(".pinned input").fill("3")
    await page.keyboard.press("Enter")
    await expect(page.locator(".pinned")).to_contain_text("Answered by sue")
    await expect(messages(page)).to_contain_text("3 boxes")


async def test_the_chats_inspector_shows_the_stored_trace_to_staff_and_no_prompt_to_others(page, shop):
    await page.goto(shop.desk.url)
    await sign_in(page, token_of(shop.caller("sue", READ)))
    await say(page, "stumble over this")
    await expect(spans(page)).to_have_count(3)
    await spans(page).first.click()
    await expect(page.get_by_text(INSTRUCTIONS)).to_be_visible()
    await expect(page.locator(".trace")).not_to_contain_text("Cost")

    await button(page, "Sign out").click()
    await sign_in(page, token_of(shop.caller("ada")))
    requested = requests_of(page)
    await say(page, "stumble over this")
    await expect(page.get_by_text("Something went wrong.").first).to_be_visible()
    await expect(spans(page)).to_have_count(0)
    await expect(screens(page)).to_have_count(0)
    assert not [url for url in requested if "/admin/" in url]


async def test_usage_by_day_and_by_user_with_its_budget_and_csv(page, shop):
    def used(id, day, user, model, cost):
        usage = Usage(1000, 100, model=model, cost=cost and Decimal(cost))
        return UsageRow(f"{shop.tenant}{id}", MID_MARCH_2026 + day * 86400, shop.tenant, user, "support", "r", usage)

    march = [used(1, 0, "ada", "small", "0.0004"), used(2, 1, "=bob", "large", "3"), used(3, 1, "zoë", "own", None)]
    await shop.desk.host.store.add_usage(march)
    await shop.thread().run("Hello there")
    await shop.enter(page, "usage", [USAGE])
    await expect(page.locator(".budget")).to_contain_text("$0.0090 of $500.00")

    await page.goto(f"{shop.desk.url}/#office=usage&month=2026-04")
    await expect(page.get_by_text("No model was called in this month.")).to_be_visible()
    await button(page, "Earlier month").click()
    await expect(page.locator(".tiles")).to_contain_text("At least $3.001 call with no price")
    await expect(table_rows(page, "Usage")).to_have_text(
        ["=boblarge11,000100$3.00", "adasmall11,000100$0.00040", "zoëown11,000100No price"]
    )
    await expect(page.locator(".day")).to_have_count(31)
    await button(page, "Tokens").click()
    one, two = [await page.get_by_title(f"2026-03-{day}").locator(".day-bar").bounding_box() for day in (15, 16)]
    assert two["height"] == pytest.approx(2 * one["height"], abs=1)

    async with page.expect_download() as downloading:
        await button(page, "Download CSV").click()
    download = await downloading.value
    assert download.suggested_filename == "usage-2026-03.csv"
    text = (await download.path()).read_text("utf-8")
    assert text.startswith("\ufeff")  # by which a spreadsheet knows UTF-8
    saved = csv.DictReader(text.removeprefix("\ufeff").splitlines())
    assert {row["user"]: row["cost"] for row in saved} == {"'=bob": "3.00", "ada": "0.0004", "zoë": ""}

    await shop.desk.host.store.add_usage([used(4, 2, "ada", "large", "2")])
    await button(page, "Model").click()
    await expect(page.locator(".tiles")).to_contain_text("At least $5.00")
    await expect(page.locator(".day-bar")).to_have_count(3)


async def test_a_rating_leads_to_its_answer_and_its_trace_and_the_reads_are_audited(page, shop):
    first = await shop.thread().run("When does it come?")
    second = await shop.thread().run("Thanks")
    await shop.thread().rate(first.messages[-1].id, "down", "It gave no date.")
    await shop.thread().rate(second.messages[-1].id, "up")
    await shop.enter(page, "feedback")
    await expect(rows(page)).to_have_count(2)
    await button(page, "Bad").click()
    await expect(rows(page)).to_have_count(1)
    await rows(page).click()
    await expect(page.locator("[data-marked]")).to_have_text("You said: When does it come?")
    await link(page, "Its trace").click()
    await expect(spans(page)).to_have_count(1)

    await link(page, "Audit log").click()
    entries = [re.compile(f"sue{did}adasupport") for did in ("Read a trace", "Read", "Followed live")]
    await expect(table_rows(page, "Audit log")).to_have_text(entries)
    await button(page, "t").first.click()
    await expect(messages(page)).to_contain_text("You said: Thanks")


async def test_documents_are_added_searched_and_removed(page, shop):
    articles = shop.desk.host.gate.knowledge_bases["articles"].of(shop.caller("ada"))
    await shop.enter(page, "knowledge", [KNOWLEDGE])
    page.expected.append("422")
    files = {
        "Rückgabe #1 100%?.md": "# Returns\r\n\r\nSend it back within 30 days.".encode("utf-8-sig"),
        "empty.txt": b"",
        "broken.pdf": b"not a PDF",
    }
    chosen = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    await page.locator(".drop input").set_input_files(chosen)
    await expect(page.locator(".uploads p")).to_have_text(
        [
            re.compile("Added, with 1 passage"),
            re.compile("empty.txt: Not added. ."),
            re.compile("broken.pdf: Not added. ."),
        ]
    )
    await page.get_by_label("Try a search").fill("send back")
    await expect(page.locator(".hits li")).to_contain_text("Send it back within 30 days.")

    await button(page, "Remove Rückgabe #1 100%?.md").click()
    await button(page, "Remove").click()
    await expect(page.get_by_text("There are no documents yet.")).to_be_visible()
    await expect(page.get_by_text("No passage matches.")).to_be_visible()
    assert await articles.search("send back") == []

    await shop.desk.host.gate.knowledge_bases["notes"].of(shop.caller("ada")).add(Document("size", "Size 39."))
    await page.get_by_role("combobox", name="Knowledge").select_option("notes")
    await page.get_by_label("User", exact=True).fill("ada")
    await expect(table_rows(page, "Documents")).to_have_text([re.compile("size")])


async def test_an_upload_replaces_its_name_however_that_is_spelled_and_a_folder_is_named_as_one(page, shop, tmp_path):
    articles = shop.desk.host.gate.knowledge_bases["articles"].of(shop.caller("ada"))
    await articles.add(Document("Rückgabe.md", "Within 14 days."), Document("Versand.md", "By post."))
    from_a_mac = tmp_path / "Ru\u0308ckgabe.md"
    from_a_mac.write_text("Within 30 days.")
    await shop.enter(page, "knowledge", [KNOWLEDGE])
    await expect(table_rows(page, "Documents")).to_have_count(2)

    place = await page.locator(".drop").bounding_box()
    dragged = {"items": [], "files": [str(from_a_mac), str(tmp_path)], "dragOperationsMask": 1}
    tools = await page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        event = {"type": step, "x": place["x"] + 5, "y": place["y"] + 20, "data": dragged}
        await tools.send("Input.dispatchDragEvent", event)
    await expect(page.locator(".uploads p")).to_have_text([re.compile("Added"), re.compile("If it is a folder")])
    assert [hit.text for hit in await articles.search("days")] == ["Within 30 days."]

    def refuse_as_too_large(route):
        return route.fulfill(status=413) if route.request.method == "POST" else route.continue_()

    page.expected.append("413")
    await page.route("**/documents*", refuse_as_too_large)
    await page.locator(".drop input").set_input_files(from_a_mac)
    await expect(page.locator(".uploads")).to_contain_text("It is larger than this server takes.")

    await button(page, "Remove Rückgabe.md").press("Enter")
    await button(page, "Remove").press("Enter")
    await expect(table_rows(page, "Documents")).to_have_count(1)
    await expect(page.locator(".sheet-card", has=page.locator(".drop"))).to_be_focused()


async def test_each_kind_of_caller_is_offered_only_what_their_scopes_allow(page, shop):
    await shop.thread("t1").run("refund skates")
    await shop.thread("t2").run("escalate Please.")
    await page.goto(shop.desk.url)

    async def become(scopes, offered):
        await sign_in(page, token_of(shop.caller("sue", *scopes)))
        await expect(button(page, "Sign out")).to_be_visible()
        await expect(screens(page)).to_have_text([re.compile(label) for label in offered])
        if offered:
            await screens(page).first.click()

    await become([APPROVE], ["Inbox"])
    await rows(page).click()
    await expect(button(page, "Approve")).to_be_visible()
    await expect(page.get_by_text("To read the conversation, you need")).to_be_visible()
    await button(page, "Sign out").click()

    await become([WRITE], ["Inbox"])
    await rows(page).click()
    await button(page, "Dismiss").click()
    await expect(page.locator(".pinned")).to_contain_text("Dismissed by sue")
    await button(page, "Sign out").click()

    await become([READ], ["All conversations", "Runs", "Feedback", "Audit log"])
    await rows(page).first.click()
    await expect(messages(page)).to_be_visible()
    await expect(button(page, "Take over")).to_have_count(0)
    await button(page, "Sign out").click()

    for scopes, offered in [([USAGE], ["Usage"]), ([KNOWLEDGE], ["Knowledge"]), (["openid", ALL_TENANTS], [])]:
        await become(scopes, offered)
        await button(page, "Sign out").click()


async def test_an_operator_of_all_tenants_can_narrow_to_one(page, shop):
    other = shop.desk.new_shop()
    await shop.thread().run("Ours")
    await other.thread().run("Theirs")
    await shop.enter(page, "conversations", [READ, USAGE, ALL_TENANTS])
    await expect(rows(page).nth(0)).to_contain_text(f"ada ({other.tenant})")
    await expect(rows(page).nth(1)).to_contain_text(f"ada ({shop.tenant})")
    await page.get_by_label("Tenant", exact=True).fill(other.tenant)
    await expect(rows(page)).to_have_text([re.compile("Theirs")])
    await link(page, "Usage").click()
    await page.reload()
    await expect(page.get_by_label("Tenant", exact=True)).to_have_value(other.tenant)
    await expect(table_rows(page, "Usage")).to_have_text([re.compile(other.tenant)])


async def test_hostile_text_stays_text_and_inside_a_dark_phones_page_on_every_screen(phone, shop):
    page = phone
    text = MARKUP + "W" * 120
    thread = shop.thread(f"../{MARKUP}?#", user=text)
    reply = await thread.run(f"refund {text}", run_id=f"a/{MARKUP}?#%")
    await thread.rate(reply.messages[-1].id, "down", text)
    await thread.take_over(by=shop.caller(MARKUP, WRITE), name=text)
    await shop.desk.host.gate.knowledge_bases["articles"].of(shop.caller("ada")).add(Document(text, text, text))

    async def check(selector):
        await expect(page.locator(selector).filter(has_text=MARKUP).first).to_be_visible()
        await expect(page.locator(".office :is(img, script)")).to_have_count(0)
        panes = page.locator(".office :is(.split, .rows, .open-header, .open-body, .pinned, .take-over, .sheet)")
        too_wide = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.className)"
        assert await panes.evaluate_all(too_wide) == []

    await shop.enter(page, "inbox")
    for screen in ("inbox", "conversations", "feedback"):
        await page.goto(f"{shop.desk.url}/#office={screen}")
        await check(".office-row")
        await rows(page).click()
        await check(".open-body")
        await check(".take-over")
        await expect(rows(page)).to_be_hidden()
    await link(page, "Its trace").click()
    await spans(page).first.click()
    await check(".span-details")
    await link(page, "Back to the list").click()
    await check(".office-row")
    for screen in ("usage", "audit", "knowledge"):
        await page.goto(f"{shop.desk.url}/#office={screen}")
        await check(".office-table")
    await page.get_by_label("Try a search").fill("onerror")
    await check(".hits")

    ink, paper = await page.locator(".sheet-card").first.evaluate(
        "(panel) => ['color', 'backgroundColor'].map((name) => +getComputedStyle(panel)[name].match(/\\d+/)[0])"
    )
    assert ink - paper > 150
    assert await page.evaluate("window.ran") is None


async def test_a_supervisor_works_by_keyboard_alone(page, shop):
    async def tab_to(target):
        await expect(target).to_be_visible()
        for _ in range(40):
            if await target.evaluate("(element) => element === document.activeElement"):
                return
            await page.keyboard.press("Tab")
        pytest.fail(f"Tab never reached {target}")

    async def use(target):
        await expect(target).to_be_enabled()
        await tab_to(target)
        await page.keyboard.press("Enter")

    await shop.thread().run("refund skates")
    await shop.enter(page, "inbox")
    await use(rows(page))
    await expect(page.get_by_role("heading", name="refund skates")).to_be_focused()
    await use(button(page, "Approve"))
    await expect(messages(page)).to_contain_text("I have the outcome.")
    await expect(page.locator(".pinned")).to_be_focused()
    await use(button(page, "Take over"))
    await expect(page.get_by_label("Reply")).to_be_focused()
    await expect(button(page, "Hand back")).to_be_enabled()
    await page.keyboard.type("It is paid.\n")
    await expect(messages(page)).to_contain_text("It is paid.")
    await use(button(page, "Hand back"))
    await expect(page.locator(".take-over")).to_be_focused()
    await use(link(page, "Runs"))
    await use(rows(page).last)
    await use(spans(page).first)
    await expect(page.get_by_text(INSTRUCTIONS)).to_be_visible()
    await use(link(page, "Back to the list"))
    await expect(rows(page).last).to_be_focused()
    assert shop.paid == ["skates"]


async def test_long_lists_threads_and_prompts_come_by_pages(page, shop):
    for number in range(51):
        await shop.thread(f"t{number}").run(f"Question {number}")
    long = shop.thread("long")
    await long.run([Message("user", f"Line {number}") for number in range(69)])
    await shop.enter(page, "conversations")
    await expect(rows(page)).to_have_count(50)
    await button(page, "Show more").click()
    await expect(rows(page)).to_have_count(52)

    await rows(page).first.click()
    await expect(messages(page).locator(".message").last).to_be_in_viewport()
    await expect(messages(page).locator(".message")).to_have_count(50)
    await button(page, "Show earlier messages").click()
    await expect(messages(page).locator(".message")).to_have_count(70)
    await expect(messages(page).get_by_text("Line 20", exact=True)).to_be_in_viewport()
    await long.run("One more")
    await expect(messages(page).locator(".message")).to_have_count(72)

    await button(page, "Traces").click()
    await spans(page).first.click()
    await expect(page.locator(".prompt-message")).to_have_count(22)
    await button(page, "Show 20 earlier of 51").click()
    await expect(page.locator(".prompt-message")).to_have_count(42)


async def test_in_the_demo_one_click_switches_between_a_customer_and_the_supervisor(page):
    model = ScriptedClient(call("refund_order", number=1003), "I have asked a supervisor.", "It is refunded.")
    async with opened(page, create_desk(model)):
        await button(page, "Refund order 1003").click()
        await expect(page.get_by_text("I have asked a supervisor.").first).to_be_visible()
        await button(page, "Globex supervisor").click()
        await expect(page.get_by_text("Nothing waits for your decision.")).to_be_visible()
        await button(page, "Acme supervisor").click()
        await rows(page).click()
        await button(page, "Approve").click()
        await expect(page.locator(".pinned")).to_contain_text("Approved by sue")
        await button(page, "Acme customer").click()
        await expect(screens(page)).to_have_count(0)
        await expect(page.get_by_text("It is refunded.").first).to_be_visible()
