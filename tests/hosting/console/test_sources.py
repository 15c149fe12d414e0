"""Citations, ratings and memory in the console."""

import pytest
from playwright.async_api import expect

from roundel import Citation, Message, Response, as_agent
from roundel.hosting import ApiKeys, Caller, Host
from roundel.knowledge import Document
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.hosting.console.driving import MARKUP, assert_sound, button, local, opened, press, say, sign_in, talk

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def test_a_citation_opens_its_passage_as_text_and_only_a_web_address_is_a_link(phone):
    page = phone
    text = "😀 Within 30 days [7]. We pay [8][7]. In `a[7]`, or [9]."
    returns = {"title": "Returns", "url": "https://acme.example/returns", "quote": MARKUP, "heading": "Returns > How"}
    manual = Citation("<i>Manual</i>", "javascript:void(0)", "manual.pdf", "We pay.", (22, 28), page=3)
    citations = (Citation(**returns, span=(0, 16)), manual, Citation(**returns, span=(22, 28)))
    model = ScriptedClient(Response([Message("assistant", text, citations=citations)]))
    async with opened(page, local(as_agent(model, name="chat"))):
        await say(page, "Hi")
        await expect(page.locator(".source")).to_have_text(["7Returns > How", "8<i>Manual</i>, page 3"])
        await expect(page.locator(".cite")).to_have_text(["7", "8", "7"])
        await press(page, "Source 8")
        await expect(page.locator(".passage blockquote")).to_have_text("We pay.")
        await expect(page.locator(".passage a")).to_have_count(0)
        await page.keyboard.press("Escape")
        await expect(button(page, "Source 8")).to_be_focused()
        await page.locator(".source").first.press("Enter")
        await expect(page.locator(".passage blockquote")).to_have_text(MARKUP)
        await expect(page.locator(".passage a")).to_have_text([returns["url"]])


async def test_an_answer_from_knowledge_is_rated_and_the_users_memory_is_shown_and_forgotten(phone):
    page, ada = phone, Caller("ada", "acme")
    host = Host(auth=ApiKeys({"key": ada}), store=MemoryStore())
    articles, memory = host.knowledge("articles", per="tenant", embedder=None), host.memory(embedder=None)
    search = articles.as_tool()
    model = ScriptedClient(call(search.name, query="returns"), "You have 30 days [1].")
    host.map_agui("/agent", as_agent(model, name="chat", tools=[search]))
    host.map_memory("/memory", memory)
    host.map_console()

    async def ratings():
        return [(row.rating, row.comment) async for row in host.feedback.list()]

    async with opened(page, host):
        await articles.of(ada).add(Document("returns", "Returns are free for 30 days.", title="Returns"))
        for fact in ("Likes tea.", "Lives in Oslo.", MARKUP):
            await memory.of(ada).add(fact)
        await sign_in(page, "key")
        await talk(page, "Can I return it?")
        await press(page, "Source 1")
        await expect(page.locator(".passage blockquote")).to_have_text("Returns are free for 30 days.")

        await press(page, "Bad answer")
        await expect(page.get_by_label("What was wrong?")).to_be_focused()
        await page.keyboard.insert_text(MARKUP)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("Thank you for telling us.")).to_be_visible()
        assert await ratings() == [("down", MARKUP)]
        await page.reload()
        await expect(button(page, "Bad answer")).to_have_attribute("aria-pressed", "true")
        for pressed, stored in [("true", [("up", "")]), ("false", [])]:
            await press(page, "Good answer")
            await expect(button(page, "Good answer")).to_have_attribute("aria-pressed", pressed)
            assert await ratings() == stored

        await press(page, "Menu")
        await page.get_by_role("link", name="Memory").press("Enter")
        facts = page.locator(".memories li p:first-child")
        await expect(facts).to_have_text([MARKUP, "Lives in Oslo.", "Likes tea."])
        await assert_sound(page)
        await press(page, "Forget: Lives in Oslo.")
        await expect(facts).to_have_text([MARKUP, "Likes tea."])
        await press(page, "Forget everything")
        await press(page, "Forget")
        await expect(page.get_by_text("Nothing is remembered about you.")).to_be_visible()
        assert [fact async for fact in memory.of(ada).list()] == []
