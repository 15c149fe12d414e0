"""Approvals and questions in the console."""

import asyncio
import datetime
import enum
from decimal import Decimal
from typing import Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field, field_validator

from roundel import as_agent, tool
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.hosting.console.driving import (
    MARKUP,
    answers,
    assert_sound,
    button,
    local,
    notes,
    opened,
    press,
    repeat_result,
    say,
    the_thread,
)

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


def paying_host(model, paid, gate=None):
    @tool(approval=True)
    async def refund(order: str) -> str:
        """Refund."""
        if gate:
            await gate.wait()
        paid.append(order)
        return f"Refunded {order}."

    return local(as_agent(model, name="chat", tools=[refund]))


async def test_a_paid_refund_stays_in_sight_after_a_regeneration_and_its_card_says_that_it_has_run(phone):
    page, paid = phone, []
    model = ScriptedClient(*[call("refund", order=MARKUP), "Settled."] * 2)
    async with opened(page, paying_host(model, paid)):
        await say(page, "Refund it")
        await expect(button(page, "Approve")).to_be_visible()
        refuse, approve = [await button(page, name).bounding_box() for name in ("Refuse", "Approve")]
        assert refuse["y"] == approve["y"]
        await press(page, "Approve")
        await press(page, "Regenerate")
        await expect(page.locator(".approval")).to_contain_text("This call has already run")
        await expect(page.locator(".ran")).to_contain_text(f"Refunded {MARKUP}.")
        await expect(page.locator(".approval button")).to_have_text(["Refuse", "Run it again"])
        await assert_sound(page)
        await press(page, "Refuse")
        await expect(answers(page)).to_have_text(["Settled."])
        await page.reload()
        await expect(notes(page)).to_contain_text([f"Refunded {MARKUP}."])
    assert paid == [MARKUP]


async def test_of_two_approvals_the_other_waits_with_its_reason_and_enter_refuses_it(phone):
    page, paid, gate = phone, [], asyncio.Event()
    model = ScriptedClient([call("refund", order="a"), call("refund", order="\u202e21")], repeat_result)
    reason = page.get_by_label("Reason for refusing")
    async with opened(page, paying_host(model, paid, gate)):
        await say(page, "Refund both")
        await reason.first.press("Enter")
        await reason.nth(1).fill(MARKUP)
        await button(page, "Approve").first.press("Enter")
        await expect(page.locator(".tool .badge")).to_have_text(["Running"])
        await expect(page.locator(".approval dd")).to_have_text(["<U+202E>21"])
        await expect(button(page, "Approve")).to_be_disabled()
        gate.set()
        await expect(button(page, "Approve")).to_be_enabled()
        await page.reload()
        await expect(reason).to_have_value(MARKUP)
        await reason.press("Enter")
        await expect(answers(page)).to_contain_text([f"Their reason: {MARKUP}"])
        await expect(page.locator(".tool .badge")).to_have_text(["Done", "Refused"])
        await expect(page.locator(".badge.bad")).to_have_count(0)
    assert paid == ["a"]


async def test_a_refusal_that_comes_after_another_tabs_approval_is_said_to_be_too_late(page):
    paid = []
    host = paying_host(ScriptedClient(call("refund", order="a"), "Paid."), paid)
    await page.route("**/events", lambda route: None)  # as for a tab in the background
    async with opened(page, host):
        async with page.expect_response("**/branches"):
            await say(page, "Refund it")
        thread = await the_thread(host)
        await thread.run(resume=[each.approve() for each in (await thread.read()).approvals])
        await press(page, "Refuse")
        await expect(notes(page)).to_have_text(["Your refusal came too late: this had already been approved."])
        await expect(page.locator(".tool .badge")).to_have_text(["Done"])
    assert paid == ["a"]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Address(BaseModel):
    street: str


class Order(BaseModel):
    account: int = Field(ge=1, description=MARKUP)
    colour: Colour
    spare: Colour | None = None
    is_gift: bool
    wants_mail: bool = True
    price: Decimal
    day: datetime.date
    boxes: int = Field(2, le=5, title="Boxes to send")
    note: str | None = "None yet"
    extras: list[Literal["bag", "card"]] = []
    sizes: list[int] = []
    address: Address

    @field_validator("day")
    @classmethod
    def is_a_weekday(cls, day):
        assert day.weekday() < 5, "we are closed"
        return day


async def test_a_questions_form_shows_its_rules_keeps_its_fields_and_gives_exact_values(phone):
    page, given = phone, []

    @workflow
    async def order(flow: Flow) -> None:
        given.append(await flow.ask(f"What would you like?\n{MARKUP}", Order))

    def group(name):
        return page.get_by_role("group", name=name)

    page.expected.append("ERR_FAILED")
    async with opened(page, local(order)):
        await say(page, "Start")
        await expect(page.get_by_label("Account")).to_have_accessible_description(f"{MARKUP} At least 1.")
        assert await page.locator(".words").inner_text() == f"What would you like?\n{MARKUP}"
        await expect(page.locator(".approval")).not_to_contain_text("$ref")
        await expect(page.get_by_label("Day")).to_have_attribute("type", "date")
        await expect(page.get_by_label("Boxes")).to_have_value("2")
        await expect(group("Wants mail").get_by_label("Yes")).to_be_checked()
        typed = {"Account": str(2**53 + 1), "Price": "0.10", "Day": "2027-01-02", "Boxes": "6", "Note": ""}
        for label, text in (typed | {"Sizes": "1\n2", "Street": "Main\nStreet"}).items():
            await page.get_by_label(label).fill(text)
        await group("Colour").get_by_label("blue").press("Space")
        await page.get_by_label("card").press("Space")
        await press(page, "Answer")
        await expect(page.locator(".field .problem:visible")).to_have_text(["Choose one.", "This must be at most 5."])
        await expect(group("Is gift").get_by_label("Yes")).to_be_focused()
        await assert_sound(page)

        await page.keyboard.press("ArrowRight")
        await page.get_by_label("Boxes").fill("3")
        await page.route("**/agent", lambda route: route.abort(), times=1)
        await page.keyboard.press("Enter")
        await expect(page.locator(".error")).to_contain_text("cannot be reached")
        await page.reload()
        await press(page, "Answer")
        await expect(page.locator(".approval > .problem")).to_contain_text("we are closed")
        await page.get_by_label("Day").fill("2027-01-04")
        await press(page, "Answer")
        for _ in ("as it happened", "as stored"):
            await expect(notes(page)).to_have_text(["Done."])
            await expect(page.locator(".asked")).to_have_text([f"What would you like? {MARKUP}"])
            await expect(page.locator(".given")).to_contain_text(f"Account: {2**53 + 1} Colour: blue")
            await expect(page.locator(".given")).to_contain_text("Boxes to send: 3")
            await expect(button(page, "Go on")).to_have_count(0)
            await assert_sound(page)
            await page.reload()
    rest = {"boxes": 3, "note": None, "extras": ["card"], "sizes": [1, 2], "address": Address(street="Main\nStreet")}
    assert given == [Order(account=2**53 + 1, colour="blue", is_gift=False, price="0.10", day="2027-01-04", **rest)]


async def test_declining_or_answering_too_late_is_no_fault_of_the_server(page):
    @workflow
    async def order(flow: Flow) -> str:
        await flow.confirm("Go ahead?")
        return await flow.ask("Which one?", expires_in=0.001 if flow.text == "Quickly" else None)

    async with opened(page, local(order)):
        await say(page, "Slowly")
        await press(page, "Approve")
        await press(page, "Decline")
        await expect(page.locator(".given")).to_have_text(["Approved", "Declined"])
        await expect(notes(page)).to_contain_text(["The workflow stopped here"])

        await say(page, "Quickly")
        await press(page, "Approve")
        await expect(page.locator(".approval header")).to_contain_text("Expired")
        await page.get_by_label("Your answer").fill("This")
        await page.keyboard.press("Enter")
        await expect(page.locator(".given").last).to_contain_text("The question expired.")
        await expect(notes(page)).to_contain_text(["The workflow stopped here"])
        await expect(page.locator(".error")).to_have_count(0)


async def test_leaving_a_version_asks_before_it_withdraws_a_question_which_can_be_asked_again(phone):
    @workflow
    async def order(flow: Flow) -> None:
        await flow.ask("Which one?")

    page, answer = phone, phone.get_by_label("Your answer")
    async with opened(page, local(order)):
        await say(page, "First")
        await expect(answer).to_be_visible()
        await press(page, "Edit")
        await page.get_by_label("Edit your message").fill("Second")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("group", name="Versions")).to_have_text("2 / 2")
        await answer.fill("This")
        await press(page, "Earlier version")
        await press(page, "Stay")
        await expect(answer).to_have_value("This")
        await expect(button(page, "Earlier version")).to_be_focused()

        await press(page, "Earlier version")
        await press(page, "Withdraw and leave")
        await expect(page.locator(".unfinished")).to_contain_text("withdrawn")
        await page.reload()
        await press(page, "Ask again")
        await answer.fill("That")
        await page.keyboard.press("Enter")
        await expect(notes(page)).to_have_text(["Done."])


async def test_a_withdrawn_call_no_longer_waits_for_staff(page):
    @tool(approver="refunds:approve")
    async def refund() -> str:
        """Refund."""
        return "Refunded."

    model = ScriptedClient("No.", call("refund"), "I have asked.", "Welcome.", "Any time.")
    async with opened(page, local(as_agent(model, name="chat", tools=[refund]))):
        await say(page, "Refund it")
        await press(page, "Regenerate")
        await expect(notes(page)).to_contain_text(["waiting for a member of staff"])
        await expect(page.locator(".tool .badge")).to_have_text(["Waiting"])
        await say(page, "Thanks")
        await expect(button(page, "Regenerate")).to_have_count(2)
        await button(page, "Regenerate").last.click()
        await expect(button(page, "Earlier version")).to_have_count(2)
        await button(page, "Earlier version").last.click()
        await expect(answers(page).last).to_have_text("Welcome.")
        await expect(page.locator(".tool .badge")).to_have_text(["Waiting"])

        await button(page, "Earlier version").first.click()
        await press(page, "Withdraw and leave")
        await expect(answers(page)).to_have_text(["No."])
        await press(page, "Later version")
        await expect(page.locator(".tool .badge")).to_have_text(["No longer waiting"])
