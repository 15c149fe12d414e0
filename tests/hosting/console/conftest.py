import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=_QUIET) as browser,
    ):
        yield browser


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A page that must log no error but those that a test puts in `page.expected`. `page.requested` has its URLs."""
    async with await browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce") as context:
        page, problems = await context.new_page(), []
        page.expected, page.requested = [], []
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda request: page.requested.append(request.url))
        yield page
    assert [each for each in problems if not any(text in each for text in page.expected)] == []
