"""The main paths of the chat and the back office in Firefox. Playwright cannot drive Debian's, so Selenium does."""

import asyncio

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.hosting.console.back_office import INSTRUCTIONS, SUPERVISOR, open_desk, token_of
from tests.support.programs import CACHE, program

pytestmark = pytest.mark.xdist_group("firefox")

_QUIET = {
    "app.normandy.enabled": False,
    "browser.region.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,  # whatever else would call home finds no host
    "toolkit.telemetry.enabled": False,
}


class Firefox:
    """Its steps block, so a test takes them on a thread while its own loop serves the host."""

    def __init__(self, driver):
        self.driver = driver

    def find(self, selector, text=""):
        def first_shown(driver):
            found = driver.find_elements(By.CSS_SELECTOR, selector)
            return next((each for each in found if each.is_displayed() and text in each.text), None)

        wait = WebDriverWait(self.driver, 30, 0.05, [StaleElementReferenceException])
        return wait.until(first_shown, f"No {selector} has {text!r}.")

    def sign_in(self, url, caller):
        self.driver.get(url)
        self.find("input[type=password]").send_keys(token_of(caller), Keys.ENTER)


@pytest.fixture(scope="module")
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr")
    options.add_argument("--headless")
    for name, value in _QUIET.items():
        options.set_preference(name, value)
    # With its path given, Selenium neither downloads a driver nor reports its use.
    service = webdriver.FirefoxService(program("geckodriver", CACHE / "geckodriver" / "bin"))
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1280, 900)
        yield Firefox(driver)


async def test_a_customer_chats_reloads_in_mid_answer_and_approves(firefox):
    def chat(loop):
        firefox.sign_in(desk.url, shop.caller("ada"))
        firefox.find(".composer textarea").send_keys("slowly", Keys.ENTER)
        firefox.find(".assistant", "The first half,")
        firefox.driver.refresh()
        firefox.find(".assistant", "The first half,")
        loop.call_soon_threadsafe(desk.go_on.set)
        firefox.find(".assistant", "The first half, and the second.")
        firefox.find("[aria-label=Regenerate]")

        firefox.find(".composer textarea").send_keys("cancel order 7", Keys.ENTER)
        firefox.find(".approval button:not([aria-disabled=true])", "Approve").click()
        firefox.find(".tool", "Cancelled.")
        firefox.find(".assistant", "That is noted.")

    async with open_desk() as desk:
        shop = desk.new_shop()
        await asyncio.to_thread(chat, asyncio.get_running_loop())


async def test_a_supervisor_approves_replies_reads_a_trace_and_adds_a_document(firefox, tmp_path):
    def work():
        firefox.sign_in(f"{desk.url}/#office=inbox", shop.caller("sue", *SUPERVISOR))
        firefox.find(".office-row", "skates").click()
        firefox.find(".open-body", "That is noted.")
        firefox.find(".approval button", "Approve").click()
        firefox.find(".open-body", "I have the outcome.")

        firefox.find(".take-over button", "Take over").click()
        firefox.find(".take-over textarea").send_keys("It is **paid**.", Keys.ENTER)
        firefox.find(".open-body strong", "paid")

        firefox.find(".sidebar a", "Runs").click()
        firefox.find(".rows li:last-child a", "tokens").click()
        firefox.find(".span > summary", "scripted").click()
        firefox.find(".prompt-message", INSTRUCTIONS)

        firefox.find(".sidebar a", "Usage").click()
        firefox.find(".office-table", "ada")
        firefox.find(".day-bar")

        firefox.find(".sidebar a", "Knowledge").click()
        firefox.find(".drop").find_element(By.CSS_SELECTOR, "input").send_keys(str(article))
        firefox.find(".office-table", "returns.md")

    article = tmp_path / "returns.md"
    article.write_text("Send it back within 30 days.")
    async with open_desk() as desk:
        shop = desk.new_shop()
        await shop.thread().run("refund skates")
        await asyncio.to_thread(work)
    assert shop.paid == ["skates"]
