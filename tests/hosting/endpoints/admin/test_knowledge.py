import base64

from roundel.hosting import Caller
from tests.hosting.endpoints.admin.office import ALL_TENANTS, KNOWLEDGE, Office, refusal

SUE, SAM = Caller("sue", "acme", [KNOWLEDGE]), Caller("sam", "globex", [KNOWLEDGE])
DOCUMENTS = "/knowledge/articles/documents"


async def test_staff_add_list_search_and_remove_their_own_tenants_documents():
    async with Office().open() as office:
        page = base64.b64encode(b"<h1>Returns</h1><p>Send it back.</p>").decode()
        assert (await office.post(SUE, DOCUMENTS, id="help/returns.html", data=page))["isChanged"]
        assert not (await office.post(SUE, DOCUMENTS, id="help/returns.html", data=page))["isChanged"]
        await office.post(SUE, DOCUMENTS, id="shipping", text="Two days.")
        await office.send(SAM, "DELETE", f"{DOCUMENTS}/shipping")
        pages = await office.pages(SUE, DOCUMENTS, limit=1)
        assert [[each["id"] for each in page] for page in pages] == [["help/returns.html"], ["shipping"]]

        async def titles(caller):
            found = await office.get(caller, "/knowledge/articles/search", query="back")
            return [each["title"] for each in found["items"]]

        assert (await titles(SUE), await titles(SAM)) == (["Returns"], [])
        await office.send(SUE, "DELETE", f"{DOCUMENTS}/help/returns.html")
        assert await titles(SUE) == []


async def test_a_document_that_cannot_be_added_is_refused_with_the_cause():
    async with Office().open() as office:
        response = await office.send(SUE, "POST", DOCUMENTS, {"id": "a.pdf", "data": ""})
        assert refusal(response) == (422, "unreadable_document")
        assert response.json()["error"]["message"] == "a.pdf is empty."
        for body in ({"id": "a", "url": "http://127.0.0.1:9"}, {"id": "", "text": "a"}, {"id": "a", "data": "!"}):
            assert (await office.send(SUE, "POST", DOCUMENTS, body)).status_code == 400, body
        assert refusal(await office.send(SUE, "GET", "/knowledge/other/documents")) == (404, "knowledge_not_found")


async def test_what_all_tenants_read_needs_the_wider_scope_and_a_users_own_needs_their_name():
    office = Office()
    office.host.knowledge("shared", per="all", embedder=None)
    notes = office.host.knowledge("notes", per="user", embedder=None)
    body, operator = {"id": "a", "text": "Text"}, Caller("op", "acme", [KNOWLEDGE, ALL_TENANTS])
    async with office.open():
        assert [each["name"] for each in (await office.get(SUE, "/knowledge"))["items"]] == ["articles", "notes"]
        assert (await office.send(SUE, "POST", "/knowledge/shared/documents", body)).status_code == 403
        assert (await office.send(operator, "POST", "/knowledge/shared/documents", body)).is_success
        assert (await office.send(SUE, "POST", DOCUMENTS, body, user="ada")).status_code == 400
        assert (await office.send(SUE, "POST", "/knowledge/notes/documents", body)).status_code == 400
        assert (await office.send(SUE, "POST", "/knowledge/notes/documents", body, user="ada")).is_success
        assert await notes.of(Caller("ada", "acme")).search("text")
