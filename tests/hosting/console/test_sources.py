import pytest
from playwright.async_api import expect

from roundel import Citation, Message, Response, as_agent
from roundel.testing import ScriptedClient
from tests.hosting.console.driving import local, opened, say

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]


async def test_sources_are_shown_as_text_and_only_web_addresses_are_links(page):
    web = Citation(
        "Returns", "https://acme.example/returns", "returns", "Within <b>30</b> days.", heading="Returns > How"
    )
    file = Citation("<i>Manual</i>", "javascript:void(0)", "manual.pdf", "We pay.", page=3)
    model = ScriptedClient(Response([Message("assistant", "In 30 days.", citations=(web, file, web))]))
    async with opened(page, local(as_agent(model, name="chat"))):
        await say(page, "Hi")
        summaries = page.locator(".source summary")
        await expect(summaries).to_have_text(["Source: Returns > How", "Source: <i>Manual</i>, page 3"])
        await summaries.first.click()
        await expect(page.get_by_text("Within <b>30</b> days.")).to_be_visible()
        await expect(page.locator(".source a")).to_have_text([web.url])
