"""Files in the console."""

import base64
import re

import pytest
from playwright.async_api import expect

from roundel import Text, as_agent
from roundel.errors import AttachmentRefusedError
from roundel.hosting import Limits
from roundel.testing import ScriptedClient, call
from tests.hosting.console.driving import (
    answers,
    attach,
    button,
    local,
    notes,
    opened,
    press,
    talk,
)

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]

PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


def files_in(message):
    return [(part.name, part.media_type, base64.b64decode(part.data)) for part in message.parts[1:]]


async def test_text_files_go_by_name_whatever_their_type_and_unusable_ones_are_refused_by_name(phone):
    page, model, hostile = phone, ScriptedClient("Read."), "<img src=x onerror=window.ran=1>.txt"
    async with opened(page, local(as_agent(model, name="eyes"), limits=Limits(body_bytes=10_000))):
        await attach(
            page,
            (hostile, "text/plain", "Blåbær".encode("utf-8-sig")),
            ("Dockerfile", "application/octet-stream", b"FROM debian"),
            ("query.sql", "application/sql", "SELECT 'é'".encode("utf-16")),
            ("dot.gif", "image/gif", PIXEL),
            ("old.csv", "application/vnd.ms-excel", "Blåbær".encode("cp1252")),
            ("empty.txt", "text/plain", b""),
            ("big.txt", "text/plain", b"x" * 10_001),
        )
        problems = "old.csv was not attached. Its text is not in UTF-8.*empty.txt.*It is empty.*big.txt.*10,000 bytes"
        await expect(page.locator(".composer .problem")).to_have_text(re.compile(problems, re.DOTALL))
        await page.reload()
        await talk(page, "Look")
        await page.reload()
        await expect(page.locator(".user .chip")).to_have_text([hostile, "Dockerfile", "query.sql"])
        await expect(page.get_by_alt_text("dot.gif")).to_have_js_property("naturalWidth", 1)
        await expect(page.locator("h1")).to_have_text("Look")
    assert files_in(model.requests[0].messages[0]) == [
        (hostile, "text/plain", "Blåbær".encode()),
        ("Dockerfile", "text/plain", b"FROM debian"),
        ("query.sql", "text/plain", "SELECT 'é'".encode()),
        ("dot.gif", "image/gif", PIXEL),
    ]


async def test_a_file_that_the_model_refuses_is_named_and_can_be_taken_out_by_an_edit(phone):
    def blind(request):
        is_all_text = all(type(part) is Text for message in request.messages for part in message.parts)
        return "Fine." if is_all_text else AttachmentRefusedError("No images.")

    page, model = phone, ScriptedClient(otherwise=blind)
    async with opened(page, local(as_agent(model, name="chat"))):
        await attach(page, ("dot.gif", "image/gif", PIXEL))
        await talk(page, "Look")
        await talk(page, "hello")
        await page.reload()
        await expect(answers(page)).to_have_text(["Fine.", "Fine."])
        await button(page, "Regenerate").first.press("Enter")
        await expect(page.get_by_role("group", name="Versions")).to_have_text("2 / 2")
        await expect(notes(page)).to_have_text(["The attachment 'dot.gif' was left out, because the model refused it."])
        await button(page, "Edit").first.press("Enter")
        await press(page, "Remove dot.gif")
        await press(page, "Save and send")
        await expect(page.get_by_role("group", name="Versions")).to_have_text("3 / 3")
        await expect(answers(page)).to_have_text(["Fine."])
        await expect(page.locator(".note, .user img")).to_have_count(0)
    assert [message.content for message in model.requests[-1].messages] == ["Look"]


async def test_stored_files_and_a_long_result_are_fetched_by_reference(page):
    page_of_notes, report = b"<script>window.ran=1</script>" * 1000, "row\n" * 10_000

    async def export():
        return report

    async def downloaded(name):
        async with page.expect_download() as download:
            await page.get_by_role("button", name=name, exact=True).click()
        file = await download.value
        return file.suggested_filename, (await file.path()).read_bytes()

    model = ScriptedClient(call("export"), "A dot.", "Still a dot.")
    async with opened(page, local(as_agent(model, name="eyes", tools=[export]), limits=Limits(result_length=20_000))):
        await attach(page, ("dot.gif", "image/gif", PIXEL + bytes(20_000)), ("notes.html", "text/html", page_of_notes))
        await expect(page.locator(".composer .chip")).to_have_count(2)
        await talk(page, "What is this?")
        await page.reload()
        await expect(page.get_by_alt_text("dot.gif")).to_have_js_property("naturalWidth", 1)
        assert await downloaded("notes.html") == ("notes.html", page_of_notes)
        await page.locator("details.tool summary").click()
        assert await downloaded("Whole result") == ("result.txt", report.encode())
        await button(page, "Regenerate").click()
        await expect(answers(page)).to_have_text(["Still a dot."])
    assert model.requests[2].messages[0].parts == model.requests[0].messages[0].parts
