"""Unsent work in the console, through expired tokens, reloads and other runs."""

import asyncio

import pytest
from playwright.async_api import expect

from roundel import Event, ToolContext, as_agent
from roundel.hosting import Caller
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.hosting.console.driving import (
    MARKUP,
    answers,
    assert_sound,
    attach,
    button,
    echo,
    field,
    local,
    notes,
    opened,
    press,
    say,
    sign_in,
    talk,
    the_thread,
)

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


class Tokens:
    """A key is a user's name and a number. Only the `current` number is accepted."""

    current = 1

    async def __call__(self, request):
        user, _, number = request.headers.get("authorization", "").removeprefix("Bearer ").partition("-")
        return Caller(user) if number == str(self.current) else None


async def test_a_token_that_expires_takes_neither_the_keyboard_nor_any_unsent_work(phone):
    page, tokens, rest = phone, Tokens(), asyncio.Event()
    model = ScriptedClient(["One ", rest, "two."], echo)
    page.expected.append("401")
    async with opened(page, local(as_agent(model, name="chat"), auth=tokens)):
        await sign_in(page, "Bearer ada-1")
        await say(page, "Count")
        await expect(answers(page).locator("p")).to_have_text(["One"])
        await attach(page, ("notes.txt", "text/plain", b"Notes"))
        await expect(page.locator(".composer .chip[aria-busy=false]")).to_be_visible()
        await press(page, "Edit")
        await page.get_by_label("Edit your message").fill(MARKUP)
        await field(page).fill("The first half")
        tokens.current = 2
        rest.set()
        await expect(page.locator(".banner")).to_contain_text("Your sign-in has expired.")
        await expect(button(page, "Send")).to_be_enabled()
        await page.keyboard.type(", and more")
        await page.keyboard.press("Enter")
        await sign_in(page, "ada-1")
        await expect(page.get_by_role("dialog")).to_contain_text("That key or token was not accepted.")
        await assert_sound(page)
        await sign_in(page, "ada-2")
        await expect(answers(page)).to_have_text(["One two.", "About The first half, and more"])
        await expect(page.get_by_label("Edit your message")).to_have_value(MARKUP)
        await expect(page.locator(".banner")).to_have_count(0)

        tokens.current = 3
        await page.reload()
        await sign_in(page, "ada-3")
        await expect(page.get_by_label("Edit your message")).to_have_value(MARKUP)
    assert model.requests[1].messages[-1].parts[1].name == "notes.txt"


async def test_a_forms_answers_outlast_a_token_and_whoever_else_signs_in_gets_nothing_of_them(page):
    @workflow
    async def quiz(flow: Flow) -> str:
        return await flow.ask("Which?") + await flow.ask("And?")

    tokens = Tokens()
    host = local(quiz, auth=tokens)
    page.expected.append("401")
    async with opened(page, host):
        await sign_in(page, "ada-1")
        await say(page, "Private")
        await page.get_by_label("Your answer").fill("Mine")
        tokens.current = 2
        await press(page, "Answer")
        await press(page, "Not now")
        await expect(page.get_by_label("Your answer")).to_have_value("Mine")
        await press(page, "Sign in again")
        await sign_in(page, "ada-2")
        await expect(page.locator(".given")).to_have_text(["Mine"])

        await page.get_by_label("Your answer").fill("Private too")
        await press(page, "Delete Private")
        tokens.current = 3
        await press(page, "Delete")
        await sign_in(page, "bob-3")
        await expect(page.get_by_text("Your conversations will be kept here.")).to_be_visible()
        await expect(page.locator("body")).not_to_contain_text("Private")
        assert "Private" not in await page.evaluate("JSON.stringify(sessionStorage)")
        assert [row.title async for row in host.threads.list()] == ["Private"]


async def test_an_open_comment_neither_takes_the_keyboard_nor_loses_it_when_the_conversation_goes_on(page):
    model = ScriptedClient("Hello.", "Again.", ["It has ", asyncio.Event()])
    host, comment = local(as_agent(model, name="chat")), page.get_by_label("What was wrong?")
    async with opened(page, host):
        await talk(page, "Hi")
        await press(page, "Bad answer")
        await expect(comment).to_be_focused()
        await talk(page, "Once more")
        await expect(field(page)).to_be_focused()

        await press(page, "Skip")
        await button(page, "Bad answer").nth(1).press("Enter")
        await comment.fill("Too")
        await (await the_thread(host)).start(Event("parcel_shipped"))
        await expect(answers(page).last).to_have_text("It has")
        await page.keyboard.type(" short")
        await expect(comment).to_have_value("Too short")


async def test_an_edit_of_the_state_outlasts_a_reload_and_never_undoes_a_runs_change_unasked(page):
    async def note(words: str, ctx: ToolContext) -> str:
        """Note."""
        ctx.state[words] = "run"
        return "Noted."

    def noting(request):
        last = request.messages[-1]
        return call("note", words=last.text) if last.role == "user" else "Noted."

    async def edit_state(text):
        await page.locator(".state").get_by_role("button", name="Edit", exact=True).click()
        await page.get_by_label("State as JSON").fill(text)

    async def stored():
        return (await (await the_thread(host)).read()).state

    host = local(as_agent(ScriptedClient(otherwise=noting), name="chat", tools=[note]))
    async with opened(page, host):
        await talk(page, "a")
        await button(page, "Inspector").click()
        await page.get_by_role("tab", name="State").click()
        await edit_state('{"a": "mine"}')
        await talk(page, "b")
        await press(page, "Save")
        await page.reload()
        await talk(page, "c")
        assert await stored() == {"a": "mine", "b": "run", "c": "run"}

        await page.get_by_role("tab", name="State").click()
        await edit_state('{"d": "mine"}')
        await press(page, "Save")
        await (await the_thread(host)).run("d")
        await expect(notes(page)).to_contain_text(["a run has changed the same part since: d."])
        await talk(page, "e")
        assert (await stored())["d"] == "run"
        await notes(page).get_by_role("button", name="Use mine").click()
        await talk(page, "f")
        assert await stored() == {"d": "mine", "e": "run", "f": "run"}


async def test_an_open_edit_outlasts_a_regeneration_and_a_deletion_elsewhere_loses_no_words(page):
    host, edit = local(as_agent(ScriptedClient("One.", "Two."), name="chat")), page.get_by_label("Edit your message")
    page.expected.append("404")
    async with opened(page, host):
        await talk(page, "Hi")
        await press(page, "Edit")
        await edit.fill("Hello")
        async with page.expect_response("**/branches"):
            await press(page, "Regenerate")
        await expect(page.get_by_role("group", name="Versions")).to_have_text("2 / 2")
        await expect(edit).to_have_value("Hello")

        await field(page).fill("Unsent")
        await (await the_thread(host)).delete()
        await press(page, "Start a new one")
        await expect(field(page)).to_have_value("Hello\nUnsent")
