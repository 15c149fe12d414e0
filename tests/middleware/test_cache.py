import asyncio
import json
import stat

import pytest
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from roundel import (
    Agent,
    ChatClient,
    ChatOptions,
    ClientInfo,
    DelegatingAgent,
    Message,
    Reasoning,
    Response,
    Session,
    ToolSpec,
    as_agent,
    as_chat_client,
)
from roundel.errors import OutputError, ProviderError, UsageError
from roundel.middleware import (
    Cache,
    CacheStore,
    Context,
    ContextProviders,
    Fallback,
    Logging,
    MemoryCache,
    SqliteCache,
    Telemetry,
    Window,
)
from roundel.providers import OpenAIChat
from roundel.testing import ScriptedClient, call
from tests.support.agui import CALLERS, Client, connect, new_host, user
from tests.support.serving import serve, until


def counting():
    model = ScriptedClient(otherwise=lambda request: f"answer {len(model.requests)}")
    return model


def lookup(city: str) -> str:
    """Look a city up."""
    return "sunny"


async def twice(target, *arguments, **options):
    ask = target.run if isinstance(target, Agent) else target.complete
    return [(await ask(*arguments, **options)).text for _ in range(2)]


@pytest.mark.parametrize("wrap", [lambda m: m, as_agent, lambda m: as_chat_client(as_agent(m, tools=[lookup]))])
async def test_a_repeated_request_is_answered_without_the_model(wrap):
    cache = Cache()
    assert await twice(wrap(counting()).use(Telemetry(), cache, Logging()), "Hi") == ["answer 1", "answer 1"]
    assert (cache.hits, cache.misses, cache.bypassed) == (1, 1, 0)


async def test_a_hit_streams_with_fresh_ids_and_costs_no_tokens():
    client = ScriptedClient([Reasoning("hm", opaque="sig"), "Good day"]).use(Cache())
    first = await client.complete("Hi")
    async with client.stream("Hi") as stream:
        updates = [update async for update in stream]
        hit = await stream.response()
    assert "".join(update.text for update in updates) == "Good day"
    assert list(hit.messages[0].parts) == list(first.messages[0].parts)
    assert updates[-1].message.id == hit.messages[0].id != first.messages[0].id
    assert first.usage.total_tokens > 0 == hit.usage.total_tokens


class Verdict(BaseModel):
    score: int


async def test_everything_that_shapes_the_answer_is_in_the_key():
    model, cache = counting(), Cache()
    agents = [
        as_agent(model),
        as_agent(model, instructions="a"),
        as_agent(model, instructions="b"),
        as_agent(model, tools=[lookup]),
        as_agent(model, tools=[ToolSpec("lookup", "Another description.")]),
        as_agent(model, options=ChatOptions(temperature=0)),
        as_agent(model, options=ChatOptions(extra_headers={"x-tenant": "a"})),
        as_agent(as_chat_client(as_agent(model, instructions="deep"))),
        as_agent(model.use(Window(100))),
        as_agent(model.use(Window(200))),
        as_agent(model.use(Fallback(ScriptedClient()))),
    ]
    for _ in range(2):
        answers = [(await as_chat_client(agent).use(cache).complete("Hi")).text for agent in agents]
        answers.append((await agents[0].use(Window(300), cache).run("Hi")).text)
        answers.append((await agents[0].use(cache).run(Message("system", "Hi"))).text)
        answers.append((await agents[0].use(cache).run("Hi", options=ChatOptions(model="other"))).text)
        assert answers == [f"answer {n + 1}" for n in range(14)]


async def test_servers_and_unnamed_models_do_not_share_answers():
    class Fixed(ChatClient):
        def __init__(self, text):
            self.text = text

        async def respond(self, request, emit):
            return Response.of(self.text)

    class Remote(Fixed):
        info = property(lambda self: ClientInfo("openai", "gpt", self.text))

    cache = Cache()
    clients = [Fixed("a"), Fixed("b"), Remote("c"), Remote("d")] * 2
    assert [(await client.use(cache).complete("Hi")).text for client in clients] == [*"abcdabcd"]
    assert cache.hits == 4


async def test_two_deployments_on_one_server_do_not_share_answers():
    async def complete(request):
        chunk = {"choices": [{"delta": {"content": request.path_params["name"]}, "finish_reason": "stop"}]}
        return PlainTextResponse(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")

    cache = Cache()
    async with serve(Starlette(routes=[Route("/{name}/chat/completions", complete, methods=["POST"])])) as url:
        for name in "abab":
            async with OpenAIChat("m", base_url=f"{url}/{name}").use(cache) as client:
                assert (await client.complete("Hi")).text == name
    assert cache.hits == 2


async def test_what_an_outer_provider_adds_is_in_the_key():
    facts = iter("aab")
    agent = as_agent(counting()).use(ContextProviders(lambda request: Context(data=next(facts))), Cache())
    assert [(await agent.run("Hi")).text for _ in range(3)] == ["answer 1", "answer 1", "answer 2"]


async def forward(request, emit, call_next):
    return await call_next(request, emit)


class Custom(DelegatingAgent):
    async def respond(self, request, emit):
        return await self.inner.respond(request, emit)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: as_agent(model).use(ContextProviders(lambda request: None)),
        lambda model: as_agent(as_chat_client(as_agent(model.use(ContextProviders(lambda request: None))))),
        lambda model: as_agent(model).use(forward),
        lambda model: Custom(as_agent(model)),
        lambda model: as_chat_client(as_agent(model), Session()),
    ],
)
async def test_input_that_the_key_cannot_see_is_never_cached(build):
    cache = Cache()
    assert await twice(build(counting()).use(cache), "Hi") == ["answer 1", "answer 2"]
    assert cache.bypassed == 2


async def test_custom_code_is_cached_under_the_key_that_it_declares():
    agent = Custom(as_agent(counting()))
    cached, agent.cache_key = agent.use(Cache()), "v1"
    assert await twice(cached, "Hi") == ["answer 1", "answer 1"]
    agent.cache_key = "v2"
    assert (await cached.run("Hi")).text == "answer 2"


async def test_calls_in_a_session_or_a_held_conversation_are_not_cached():
    agent = as_agent(counting()).use(Cache())
    assert [(await agent.run("Hi", session=Session())).text for _ in range(2)] == ["answer 1", "answer 2"]
    assert await twice(counting().use(Cache()), "Hi", options=ChatOptions(conversation_id="c")) == [
        "answer 1",
        "answer 2",
    ]


@pytest.mark.parametrize(
    "reply",
    [
        call("lookup", city="Oslo"),
        Response(finish_reason="empty"),
        Response([Message("assistant", "cut", cut_short="length")], "length"),
        Response([Message("assistant", "held")], conversation_id="c"),
    ],
)
async def test_only_a_whole_answer_is_stored(reply):
    assert (await twice(ScriptedClient(reply, "fresh").use(Cache()), "Hi"))[1] == "fresh"


async def test_failures_and_answers_that_do_not_parse_are_not_stored():
    client = ScriptedClient(["half", ProviderError("down")], "junk", '{"score": 3}').use(Cache())
    for error in (ProviderError, OutputError):
        with pytest.raises(error):
            await client.complete("Hi", output=Verdict, output_retries=0)
    assert [(await client.complete("Hi", output=Verdict)).value.score for _ in range(2)] == [3, 3]


async def test_a_run_in_which_a_tool_ran_is_not_stored_even_if_its_messages_hide_that():
    async def answer_only(request, emit, call_next):
        return Response.of((await call_next(request, lambda update: None)).text)

    answer_only.cache_key = ()
    for layers in ([], [answer_only]):
        model = ScriptedClient(call("lookup", city="Oslo"), "one", call("lookup", city="Oslo"), "two")
        client = as_chat_client(as_agent(model, tools=[lookup]).use(*layers)).use(Cache())
        assert await twice(client, "Hi") == ["one", "two"]


async def test_under_an_agent_the_answer_to_the_same_tool_result_is_a_hit():
    model = ScriptedClient(call("lookup", city="Oslo"), "one", call("lookup", city="Oslo"))
    assert await twice(as_agent(model.use(Cache()), tools=[lookup]), "Hi") == ["one", "one"]


@pytest.mark.parametrize("tools, calls", [([], 1), ([lookup], 5)])
async def test_identical_requests_in_flight_merge_unless_they_offer_tools(tools, calls):
    go = asyncio.Event()
    model = ScriptedClient(otherwise=[go, "Hello"])
    agent = as_agent(model, tools=tools).use(Cache())
    runs = asyncio.gather(*(agent.run("Hi") for _ in range(5)))
    await until(lambda: model.requests)
    go.set()
    assert len({reply.messages[0].id for reply in await runs}) == 5
    assert len(model.requests) == calls


@pytest.mark.parametrize("cancel, calls", [(True, 2), (False, 4)])
async def test_waiters_outlive_the_request_that_they_waited_for(cancel, calls):
    go = asyncio.Event()
    model = ScriptedClient([go, ProviderError("down")], otherwise="Hello")
    client = model.use(Cache())
    first, *rest = [asyncio.create_task(client.complete("Hi")) for _ in range(4)]
    await until(lambda: model.requests)
    first.cancel() if cancel else go.set()
    assert [reply.text for reply in await asyncio.gather(*rest)] == ["Hello"] * 3
    assert isinstance((await asyncio.gather(first, return_exceptions=True))[0], BaseException)
    assert len(model.requests) == calls


async def test_one_cache_at_two_depths_does_not_wait_for_itself():
    cache = Cache()
    assert await twice(as_agent(counting().use(cache)).use(cache, cache), "Hi") == ["answer 1", "answer 1"]


@pytest.mark.parametrize("same_isolation_key", [False, True])
async def test_tenants_never_get_each_others_answers(same_isolation_key):
    host = new_host()
    if same_isolation_key:
        host.isolation_key(lambda: "everyone")
    host.map_agui("/agui", as_agent(counting().use(Cache())))
    async with connect(host) as ada:
        callers = [ada, Client(ada.http, ada.url, "bob")] * 2
        texts = [(await caller.run(user("u"), thread=f"t{n}")).text for n, caller in enumerate(callers)]
    assert texts == ["answer 1", "answer 2", "answer 1", "answer 2"]


async def test_a_sqlite_cache_is_private_and_outlives_its_object(tmp_path):
    path = tmp_path / "new" / "cache.db"
    await ScriptedClient("kept").use(Cache(path)).complete("Hi")
    assert (await ScriptedClient().use(Cache(f"sqlite:///{path}")).complete("Hi")).text == "kept"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("make", [lambda path, **bounds: MemoryCache(**bounds), SqliteCache])
async def test_stores_expire_and_stay_bounded(make, tmp_path):
    store = make(tmp_path / "cache.db", max_entries=3)
    for key in "abcde":
        await store.put(key, key.encode(), 600)
    assert [await store.get(key) for key in "abcde"] == [None, None, b"c", b"d", b"e"]
    await store.put("e", b"brief", 0.001)
    await asyncio.sleep(0.01)
    assert await store.get("e") is None


async def test_memory_drops_what_was_used_longest_ago_to_stay_within_its_bytes():
    store = MemoryCache(max_bytes=10)
    for key, size in [("a", 4), ("b", 4), ("huge", 11), ("c", 4)]:
        await store.put(key, bytes(size), 600)
        await store.get("a")
    assert [key for key in ("a", "b", "huge", "c") if await store.get(key)] == ["a", "c"]


async def test_a_broken_store_costs_only_the_saving(caplog):
    class Broken(CacheStore):
        async def get(self, key):
            return b"not an entry"

        async def put(self, key, value, ttl):
            raise OSError("disk full")

    assert await twice(counting().use(Cache(Broken())), "Hi") == ["answer 1", "answer 2"]
    assert "disk full" in caplog.text


@pytest.mark.parametrize("options", [{"ttl": 0}, {"store": "redis://cache"}])
def test_bad_settings_are_refused(options):
    with pytest.raises(UsageError):
        Cache(**options)


@pytest.mark.parametrize("on_disk", [False, True])
async def test_erasing_a_caller_erases_their_cached_answers_and_nobody_elses(on_disk, tmp_path):
    host = new_host()
    host.map_agui("/agui", as_agent(counting().use(Cache(tmp_path / "cache.db" if on_disk else None))))
    async with connect(host) as ada:
        callers = [ada, Client(ada.http, ada.url, "bob")]
        assert [(await caller.run(user("u"))).text for caller in callers] == ["answer 1", "answer 2"]
        await host.erase(CALLERS["ada"])
        assert [(await caller.run(user("u"), thread="new")).text for caller in callers] == ["answer 3", "answer 2"]
