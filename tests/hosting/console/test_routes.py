"""The console's routes, without a browser."""

import asyncio
import re
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.requests import Request

from roundel import RoundelError, as_agent
from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient

CALLERS = {"ada": Caller("ada", "acme", scopes=["admin"]), "bob": Caller("bob", "globex")}


def is_admin(ctx):
    return "admin" in ctx.caller.scopes


def never_built():
    raise AssertionError("Listing built an agent.")


@pytest.fixture
def host():
    return Host(auth=ApiKeys(CALLERS), store=MemoryStore())


@asynccontextmanager
async def client_of(host):
    headers = {"authorization": "Bearer ada"}
    transport = httpx.ASGITransport(host)
    async with (
        host.lifespan(),
        httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers) as client,
    ):
        yield client


async def listed(client, key):
    response = await client.get("/_console/api/agents", headers={"authorization": f"Bearer {key}"})
    return [(agent["name"], agent["path"]) for agent in response.json()["agents"]]


@pytest.fixture
async def render(host):
    async def render(text):
        async with client_of(host) as client:
            return (await client.post("/_console/api/markdown", json={"texts": [text]})).json()["html"][0]

    host.map_console()
    return render


async def test_the_console_is_off_until_it_is_mapped(host):
    async with client_of(host) as client:
        assert (await client.get("/")).status_code == 404
        host.map_console()
        response = await client.get("/")
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


async def test_a_browser_keeps_the_pages_files_and_nothing_else(host):
    host.map_console()
    async with client_of(host) as client:
        script = re.search(r'src="(_console/\w+/main.js)"', (await client.get("/")).text)[1]
        paths = [script, "", "_console/api/settings", "_console/api/agents"]
        kept = [(await client.get(f"/{path}")).headers["cache-control"] for path in paths]
    assert kept == ["max-age=31536000, immutable", "no-store", "no-store", "no-store"]


async def test_only_the_page_and_its_settings_need_no_credentials(host):
    host.agent("secret-name", lifetime="scoped")(never_built)
    host.map_agui("/a", "secret-name")
    host.map_console(authorize=is_admin)
    async with client_of(host) as client:
        for key, status in [("nobody", 401), ("bob", 403), ("ada", 200)]:
            client.headers["authorization"] = f"Bearer {key}"
            assert (await client.get("/_console/api/agents")).status_code == status
            assert (await client.post("/_console/api/markdown", json={"texts": []})).status_code == status
            settings = await client.get("/_console/api/settings")
            assert settings.json()["demoKeys"] == [] and "secret-name" not in settings.text


async def test_the_picker_lists_only_what_the_caller_may_use(host):
    for name, authorize in [("help", None), ("payroll", is_admin), ("unmapped", None), ("narrowed", None)]:
        host.agent(name, lifetime="scoped", authorize=authorize)(never_built)
    host.map_agui("/help", "help")
    host.map_agui("/narrowed", "narrowed", authorize=is_admin)
    host.map_agui("/instance", as_agent(ScriptedClient(), name="judge"))
    host.map_agui(
        "/agents/{a}", select=lambda ctx: {"help": "help", "payroll": "payroll"}.get(ctx.request.path_params["a"])
    )
    host.map_openai("/v1", "unmapped")
    host.map_console()
    async with client_of(host) as client:
        everyones = [("help", "/help"), ("judge", "/instance")]
        assert await listed(client, "bob") == everyones
        assert set(await listed(client, "ada")) == {
            *everyones,
            ("narrowed", "/narrowed"),
            ("payroll", "/agents/payroll"),
        }


async def test_named_paths_are_checked_each_with_services_of_its_own(host):
    class Shop:
        def __init__(self, request: Request):
            self.name = request.path_params["shop"]

    async def owns_shop(ctx):
        return (await ctx.services.get(Shop)).name == ctx.caller.tenant

    host.service(Shop, lifetime="scoped")
    host.agent("support", lifetime="scoped")(never_built)
    host.map_agui("/shops/{shop}", "support", authorize=owns_shop)
    host.map_console(agent_paths=["/shops/acme", "/shops/globex", "/nowhere"])
    async with client_of(host) as client:
        assert await listed(client, "ada") == [("support", "/shops/acme")]
        assert await listed(client, "bob") == [("support", "/shops/globex")]


@pytest.mark.parametrize("options", [{"path": "console"}, {"path": "/{tenant}"}, {"agent_paths": "/a"}])
def test_a_path_that_cannot_work_is_refused(host, options):
    with pytest.raises(RoundelError, match="path"):
        host.map_console(**options)


@pytest.mark.parametrize(
    "text",
    [
        "<b onclick=f()>a</b>\n\n<script>f()</script>",
        "[a](javascript:f())",
        "[a](JaVaScRiPt&#58;f())",
        "<vbscript:f>",
        "[a](/agent/threads) [a](//elsewhere.invalid)",
        "![a](data:image/png;base64,AAAA)",
    ],
)
async def test_html_and_unsafe_links_stay_text(render, text):
    assert set(re.findall(r"<(\w+)", await render(text))) == {"p"}


@pytest.mark.parametrize(
    ("text", "links"),
    [
        ("See https://a.invalid/b_c/__d__.py?e=1&f=2.", ["https://a.invalid/b_c/__d__.py?e=1&amp;f=2"]),
        ("(http://a.invalid/b_(c)), **https://d.invalid**!", ["http://a.invalid/b_(c)", "https://d.invalid"]),
        ("[https://a.invalid](https://b.invalid) `https://c.invalid`", ["https://b.invalid"]),
        ('https://a.invalid"onclick=f() xhttps://b.invalid https://', ["https://a.invalid"]),
    ],
)
async def test_a_bare_address_becomes_a_link_without_the_sentences_punctuation(render, text, links):
    assert re.findall(r'href="([^"]*)"', await render(text)) == links


async def test_an_image_becomes_a_link_that_opens_apart(render):
    link = '<a href="https://a.invalid/b.png" target="_blank" rel="noopener noreferrer">Image: &lt;i&gt;</a>'
    assert await render("![<i>](https://a.invalid/b.png)") == f"<p>{link}</p>\n"


@pytest.mark.parametrize(
    "text",
    [
        "|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250,
        "[a]: https://a.invalid/" + "a" * 2000 + "\n\n" + "[a]" * 1000,
    ],
    ids=["padded table", "repeated reference"],
)
async def test_the_html_stays_in_proportion_to_the_text(render, text):
    assert len(await render(text)) < 20 * len(text)


@pytest.mark.parametrize("texts", [["a" * 25_001] * 2, ["a"] * 201, [1]], ids=["long", "many", "not text"])
async def test_too_much_markdown_is_refused(host, texts):
    host.map_console()
    async with client_of(host) as client:
        response = await client.post("/_console/api/markdown", json={"texts": texts})
    assert response.status_code == 400 and "texts" in response.json()["error"]["message"]


async def test_text_that_is_too_intricate_to_parse_cheaply_stays_text_and_long_prose_does_not(host):
    host.map_console()
    async with client_of(host) as client:
        texts = ["<b>" + "![" * 24_000, "Some **bold** words, `code` and a [link](https://a.invalid).\n\n" * 700]
        intricate, prose = [
            (await client.post("/_console/api/markdown", json={"texts": [text]})).json()["html"][0] for text in texts
        ]
    assert intricate.startswith("<pre>&lt;b&gt;![![")
    assert prose.count("<strong>") == 700


async def test_one_callers_markdown_does_not_wait_behind_all_of_anothers(host):
    host.map_console()
    served = []

    async def ask(key):
        body, headers = {"texts": ["- a\n" * 500]}, {"authorization": f"Bearer {key}"}
        (await client.post("/_console/api/markdown", json=body, headers=headers)).raise_for_status()
        served.append(key)

    async with client_of(host) as client:
        await asyncio.gather(*map(ask, ["ada"] * 8 + ["bob"]))
    assert served.index("bob") < 4
