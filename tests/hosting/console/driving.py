"""What the browser tests do with the page."""

from contextlib import asynccontextmanager

from playwright.async_api import expect

from roundel.hosting import Host, SingleUser
from roundel.stores import MemoryStore

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"
_IS_SOUND = """() => [
    window.ran === undefined,
    !document.querySelector("#app script, #app img[src=x]"),
    [...document.querySelectorAll("html, .scroller, .screen")].every((each) => each.scrollWidth <= each.clientWidth),
]"""


@asynccontextmanager
async def opened(page, host, path="/", through=None):
    """Open the host's console, perhaps `through` an app that is in front of it."""
    page.site.app = through or host
    async with host.lifespan():
        await page.goto(page.site.url + path)
        try:
            yield page.site.url
            await assert_sound(page)
        finally:
            await page.goto("about:blank")


async def assert_sound(page):
    """No text has run or become an element, and nothing scrolls sideways."""
    assert await page.evaluate(_IS_SOUND) == [True, True, True]


def requests_of(page):
    """A list that gets the URL of each request from now on."""
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    return urls


def local(agent, **options):
    host = Host(**{"auth": SingleUser(), "store": MemoryStore(), "drain_seconds": 0} | options)
    host.map_agui("/agent", agent)
    host.map_console()
    return host


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page):
    return page.get_by_label("Message", exact=True)


def answers(page):
    return page.locator(".column > .messages > .assistant > .markdown:visible")


def bubbles(page):
    return page.locator(".bubble")


def notes(page):
    return page.locator(".column .note")


def titles(page):
    return page.locator(".threads a span")


async def say(page, text):
    await field(page).fill(text)
    await expect(button(page, "Send")).to_be_enabled()
    await field(page).press("Enter")


async def talk(page, text):
    """Say something, and wait until its run has ended."""
    await say(page, text)
    await expect(bubbles(page).last).to_have_text(text)
    await expect(button(page, "Send")).to_be_visible()


async def press(page, name):
    """Use a button by keyboard."""
    await expect(button(page, name)).to_be_enabled()
    await button(page, name).press("Enter")


async def attach(page, *files):
    """Each file is its name, the type that a browser would give it, and its bytes."""
    chosen = [{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files]
    await page.locator("input[type=file]").set_input_files(chosen)


async def the_thread(host):
    [row] = [row async for row in host.threads.list()]
    return host.thread(row.agent, row.id, owner=row.owner)


async def sign_in(page, key):
    await page.get_by_label("API key or token").fill(key)
    await page.keyboard.press("Enter")


def repeat_result(request):
    return request.messages[-1].tool_results[0].content


def echo(request):
    return f"About {request.messages[-1].text}"
