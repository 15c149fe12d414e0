"""What the browser tests do with the page."""

from contextlib import asynccontextmanager

from playwright.async_api import expect

from roundel.hosting import Host, SingleUser
from roundel.stores import MemoryStore
from tests.support.serving import serve


@asynccontextmanager
async def opened(page, app, path="/"):
    async with serve(app) as url:
        await page.goto(url + path)
        try:
            yield url
        finally:
            await page.goto("about:blank")


def local(agent, **options):
    host = Host(auth=SingleUser(), store=MemoryStore(), drain_seconds=0, **options)
    host.map_agui("/agent", agent)
    host.map_console()
    return host


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page):
    return page.get_by_label("Message", exact=True)


def answers(page):
    return page.locator(".column > .messages > .assistant > .markdown:visible")


async def say(page, text):
    await field(page).fill(text)
    await expect(button(page, "Send")).to_be_enabled()
    await field(page).press("Enter")


async def sign_in(page, key):
    await page.get_by_label("API key or token").fill(key)
    await page.keyboard.press("Enter")


def repeat_result(request):
    return request.messages[-1].tool_results[0].content
