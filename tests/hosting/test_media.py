import pytest
from starlette.responses import PlainTextResponse

from roundel import Media, as_agent
from roundel.testing import ScriptedClient, call
from tests.support.agui import CALLERS, Client, connect, hosted, new_host, user
from tests.support.serving import serve


def image(kind, value, media_type="image/png"):
    return {"type": "image", "source": {"type": kind, "value": value, "mimeType": media_type}}


async def admitted(client, model, part, thread="t"):
    """Whether the model gets the part. If not, the client must be told, and the run must go on."""
    run = await client.run(user("1", [{"type": "text", "text": "See"}, part]), thread=thread)
    [message] = model.requests[-1].messages
    passed = any(isinstance(each, Media) for each in message.parts)
    assert run.text == "Ok" and message.text.startswith("See")
    assert ("part_skipped" in repr(run.events)) != passed
    return passed


def model():
    return ScriptedClient(otherwise="Ok")


async def test_a_url_reaches_the_model_only_if_its_host_is_named():
    urls = {
        "https://cdn.example/a.png?size=2": True,
        "HTTP://CDN.example/a.png": True,
        "https://files.example:8443/a.png": True,
        "https://files.example/a.png": False,
        "https://cdn.example:8443/a.png": False,
        "https://other.example/cdn.example": False,
        "https://cdn.example.other.example/": False,
        "https://sub.cdn.example/": False,
        "https://cdn.example@other.example/": False,
        "https://cdn.example\\@other.example/": False,
        "https://cdn.example/\n": False,
        "ftp://cdn.example/a.png": False,
        "a.png": False,
        "": False,
    }
    async with hosted(as_agent(scripted := model()), media_hosts=["cdn.example", "files.example:8443"]) as client:
        found = {url: await admitted(client, scripted, image("url", url), str(n)) for n, url in enumerate(urls)}
    assert found == urls


@pytest.mark.parametrize("named", [False, True])
async def test_the_host_never_fetches_a_url(named):
    fetched = []

    async def files(scope, receive, send):
        fetched.append(scope["path"])
        await PlainTextResponse("")(scope, receive, send)

    async with serve(files, lifespan="off") as url:
        options = {"media_hosts": [url.removeprefix("http://")]} if named else {}
        async with hosted(as_agent(scripted := model()), **options) as client:
            assert await admitted(client, scripted, image("url", f"{url}/a.png")) == named
    assert fetched == []


@pytest.mark.parametrize(
    ("part", "passes"),
    [
        (image("data", "AAAA"), True),
        (image("data", ""), False),
        (image("data", "AAAA", "image/png,x"), False),
        ({"type": "binary", "mimeType": "image/png", "data": "AAAA"}, True),
        ({"type": "binary", "mimeType": "image/png", "url": "https://cdn.example/a.png"}, False),
        ({"type": "hologram"}, False),
    ],
)
async def test_inline_data_passes_and_what_cannot_be_used_is_skipped(part, passes):
    async with hosted(as_agent(scripted := model())) as client:
        assert await admitted(client, scripted, part) == passes


async def test_a_file_handle_passes_only_under_the_isolation_key_that_it_was_issued_to():
    (host := new_host()).map_agui("/agui", as_agent(scripted := model()))
    async with connect(host) as ada:
        assert not await admitted(ada, scripted, image("file", "file-1"), "before")
        await host.issue_file(CALLERS["ada"], "file-1")
        assert await admitted(ada, scripted, image("file", "file-1"))
        assert not await admitted(ada, scripted, image("file", "file-2"), "another")
        assert not await admitted(Client(ada.http, ada.url, "bob"), scripted, image("file", "file-1"))


async def test_a_frontend_tools_result_gets_the_same_check():
    scripted, tools = ScriptedClient(call("photo"), "Ok"), [{"name": "photo", "description": ""}]
    async with hosted(as_agent(scripted)) as client:
        [started] = (await client.run(user("1"), tools=tools)).of("TOOL_CALL_START")
        content = [image("url", "https://cdn.example/a.png"), image("data", "AAAA")]
        await client.run(
            {"id": "2", "role": "tool", "toolCallId": started["toolCallId"], "content": content}, tools=tools
        )
    assert scripted.requests[1].messages[-1].tool_results[0].media == (Media("image", "image/png", "AAAA"),)
