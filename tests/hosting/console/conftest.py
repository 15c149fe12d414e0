import re
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support.serving import serve

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    """It has one context for all tests, so that a site's files are fetched once."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=_QUIET) as browser,
    ):
        await browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")
        yield browser


class Site:
    """Serves whichever app a test gives it."""

    url = app = None

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def site():
    site = Site()
    async with serve(site, lifespan="off") as site.url:
        yield site


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, site):
    """A page that must log no error but those that a test puts in `page.expected`."""
    [context] = browser.contexts
    problems, origins = [], set()
    async with await context.new_page() as page:
        page.expected, page.site = [], site
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("framenavigated", lambda frame: origins.update(re.findall(r"^http://[^/]+", frame.url)))
        yield page
        await context.set_offline(False)
        tools = await context.new_cdp_session(page)
        for origin in origins:
            await tools.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "local_storage,cookies"})
    assert [each for each in problems if not any(text in each for text in page.expected)] == []


@pytest_asyncio.fixture(loop_scope="session")
async def phone(page):
    """The page at a phone's width, in dark mode."""
    await page.set_viewport_size({"width": 340, "height": 640})
    await page.emulate_media(color_scheme="dark")
    return page
