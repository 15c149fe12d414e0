"""Addresses, keys, retries, proxies and certificates."""

import asyncio
import datetime
import ipaddress
import os
import ssl
import subprocess
import sys
import time
from email.utils import formatdate

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from roundel import ChatOptions
from roundel.chat.options import ToolSpec
from roundel.errors import ProviderAuthError, ProviderConnectionError, ProviderError, UsageError
from roundel.protocols.servers import ANTHROPIC, SERVERS
from roundel.providers import Anthropic, OpenAIChat, OpenAIResponses, attempts, client_for
from roundel.remote import A2AAgent, AGUIAgent
from tests.providers.upstream import KEY, Chat, Messages, Reply, Responses, chunk, sse, upstream
from tests.support.models import OPENAI
from tests.support.programs import free_port

ALL = {**SERVERS, "anthropic": ANTHROPIC}
HELLO = Chat.says("Hello.")


def key_variable(server):
    return next(name for name in server.key_variables if name.endswith("_KEY"))


def hello(request, body):
    """Answers in whichever API was called."""
    return {"responses": Responses, "messages": Messages}.get(request.path.rpartition("/")[2], Chat).says("Hello.")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Every provider has a key of its own, and no address or proxy is set."""
    for server in ALL.values():
        for name in (*server.url_variables, *server.key_variables):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(key_variable(server), f"key-of-{server.name}")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch


@pytest.fixture
def waits(monkeypatch):
    """The delays before retries, which are recorded and not waited for."""
    seen, delay_of = [], attempts._retry_delay

    def record(*given):
        delay = delay_of(*given)
        seen.append(delay)
        return delay and 0

    monkeypatch.setattr(attempts, "_retry_delay", record)
    return seen


@pytest.mark.parametrize("provider", [name for name in ALL if ALL[name].url_variables])
async def test_a_name_builds_a_client_from_its_providers_variables(provider, environment):
    async with upstream(answer=hello) as server:
        environment.setenv(ALL[provider].url_variables[0], server.url.removesuffix("/v1"))
        reply = await client_for(f"{provider}:model:8b").complete("Hi")
    [request] = server.requests
    paths = {"openai": "/chat/completions", "azure": "/openai/v1/responses", "anthropic": "/v1/messages"}
    assert (request.path, server.bodies[0]["model"]) == (paths.get(provider, "/v1/chat/completions"), "model:8b")
    header = {"azure": "api-key", "anthropic": "x-api-key"}.get(provider, "authorization")
    assert [(name.lower(), value.split()[-1]) for name, value in request.headers.items() if "key-of" in value] == [
        (header, f"key-of-{provider}")
    ]
    assert reply.usage.provider == provider


@pytest.mark.parametrize("provider", ALL)
async def test_no_key_from_the_environment_goes_to_a_given_address(provider):
    async with upstream(answer=hello) as server:
        await client_for(f"{provider}:model", base_url=server.url).complete("Hi")
    assert "key-of" not in str(server.requests[0].headers)


@pytest.mark.parametrize("blank", ["", " ", "\n"])
@pytest.mark.parametrize("provider", ALL)
def test_a_blank_key_never_stands_for_the_environments(provider, blank, environment):
    environment.setenv("AZURE_OPENAI_ENDPOINT", "http://127.0.0.1:1")
    with pytest.raises(UsageError, match="blank"):
        client_for(f"{provider}:model", api_key=blank)


@pytest.mark.parametrize("settings", [{"api_key": None}, {"api_key": None, "base_url": None}])
@pytest.mark.parametrize("provider", ALL)
def test_a_key_of_none_never_stands_for_the_environments(provider, settings):
    with pytest.raises(UsageError, match="api_key is None"):
        client_for(f"{provider}:model", **settings)


async def test_a_key_of_none_sends_none_to_a_given_address():
    async with upstream(HELLO) as server:
        await OpenAIChat("model", base_url=server.url, api_key=None).complete("Hi")
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("provider", ALL)
def test_a_blank_address_never_stands_for_the_environments(provider):
    with pytest.raises(UsageError, match="base_url"):
        client_for(f"{provider}:model", base_url="")


@pytest.mark.parametrize(
    "settings",
    [{"api_key": lambda: ""}, {"extra_headers": {"Authorization": "Bearer "}}, {"extra_headers": {"x-api-key": ""}}],
)
async def test_a_blank_token_or_key_header_is_never_sent(settings):
    async with upstream(HELLO) as server:
        with pytest.raises(UsageError, match="blank"):
            await server.client(Chat, **settings).complete("Hi")
    assert server.requests == []


@pytest.mark.parametrize("kind", [AGUIAgent, A2AAgent])
async def test_a_remote_agent_refuses_a_blank_key(kind):
    blank = {"Authorization": "Bearer "}
    async with upstream() as server:
        with pytest.raises(UsageError, match="blank"):
            kind(server.url, headers=blank)
        with pytest.raises(UsageError, match="blank"):
            await kind(server.url, headers=lambda: blank).run("Hi")


@pytest.mark.parametrize("provider", [name for name in ALL if ALL[name].needs_key and ALL[name].url])
def test_a_hosted_provider_needs_its_own_key_and_ignores_openais_address(provider, environment):
    if provider != "openai":
        environment.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert ALL[provider].url.startswith(f"https://{client_for(f'{provider}:model').info.address}")
    environment.delenv(variable := ALL[provider].key_variables[0])
    with pytest.raises(UsageError, match=variable):
        client_for(f"{provider}:model")


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://api.groq.com/openai/v1", "groq"),
        ("https://x.openai.azure.com", "azure"),
        ("https://notmistral.ai", "openai"),
    ],
)
def test_a_hosted_service_is_known_by_its_address(url, provider):
    assert OpenAIChat("model", base_url=url).info.provider == provider


@pytest.mark.parametrize(("host", "address"), [("box", "box:11434"), ("box:1", "box:1"), ("https://box", "box")])
def test_ollamas_own_variable_is_read(host, address, environment):
    environment.setenv("OLLAMA_HOST", host)
    assert client_for("ollama:model").info.address == address


@pytest.mark.parametrize("api", [Chat, Responses])
async def test_azure_takes_a_fresh_token_for_each_request_and_keeps_its_query(api):
    async def later():
        return "three"

    async with upstream(*[api.says("Hello.")] * 3) as server:
        root = "/openai/deployments/d" if api is Chat else "/openai"
        url = server.url.replace("/v1", f"{root}?api-version=2024-10-21")
        client = server.client(api, provider="azure", base_url=url, api_key=iter(["one", "two"]).__next__)
        for each in (client, client, server.client(api, provider="azure", api_key=later)):
            await each.complete("Hi")
    assert [request.headers["authorization"] for request in server.requests] == [
        "Bearer one",
        "Bearer two",
        "Bearer three",
    ]
    assert server.requests[0].path.removeprefix(root) in ("/chat/completions", "/responses")
    assert (server.requests[0].query["api-version"], "api-key" in server.requests[0].headers) == ("2024-10-21", False)


@pytest.mark.parametrize(
    ("provider", "variable", "sent"),
    [("anthropic", "ANTHROPIC_AUTH_TOKEN", "key-of-anthropic"), ("azure", "AZURE_OPENAI_AD_TOKEN", "Bearer token")],
)
async def test_a_token_in_the_environment_is_read_as_the_sdk_reads_it(provider, variable, sent, environment):
    async with upstream(answer=hello) as server:
        environment.setenv(ALL[provider].url_variables[0], server.url)
        environment.setenv(variable, "token")
        await client_for(f"{provider}:model").complete("Hi")
        await client_for(f"{provider}:model", api_key="own").complete("Hi")
        environment.delenv(key_variable(ALL[provider]))
        await client_for(f"{provider}:model").complete("Hi")
    names = ("authorization", "api-key", "x-api-key")
    credentials = [[each.headers[name] for name in names if name in each.headers] for each in server.requests]
    assert credentials == [[sent], ["own"], ["Bearer token"]]


DEPLOYMENT = "/openai/deployments/d/chat/completions?api-version=2025-01-01-preview"


@pytest.mark.parametrize(
    ("name", "given", "called"),
    [
        ("azure:d", "/", "/openai/v1/responses"),
        ("azure:d", "/openai/", "/openai/v1/responses"),
        ("azure:d", "/openai/v1/", "/openai/v1/responses"),
        ("azure:d", "/openai/v1/responses", "/openai/v1/responses"),
        ("azure:d", "/api/projects/mine", "/api/projects/mine/openai/v1/responses"),
        ("azure:d", DEPLOYMENT, "/openai/v1/responses"),
        ("azure:another", DEPLOYMENT, DEPLOYMENT),
        (
            "azure:d",
            "/openai/responses?api-version=2025-04-01-preview",
            "/openai/responses?api-version=2025-04-01-preview",
        ),
        ("azure-chat:d", DEPLOYMENT, DEPLOYMENT),
        ("azure-chat:d", "/openai/", "/openai/v1/chat/completions"),
        ("azure-chat:d", "/openai/responses?api-version=2025-04-01-preview", "/openai/v1/chat/completions"),
        ("anthropic:d", "/anthropic/v1/messages", "/anthropic/v1/messages"),
        ("vllm:d", "/v1/chat/completions", "/v1/chat/completions"),
    ],
)
async def test_an_address_works_as_the_portal_gives_it(name, given, called):
    async with upstream(answer=hello) as server:
        await client_for(name, base_url=server.url.replace("/v1", given)).complete("Hi")
    assert server.requests[0].path_qs == called


@pytest.mark.parametrize(
    ("name", "settings", "api"),
    [
        ("openai:any", {}, "responses"),
        ("openai:gpt-audio", {}, "chat/completions"),
        ("openai-chat:any", {}, "chat/completions"),
        (f"openai:{OPENAI}", {"base_url": "http://127.0.0.1:1"}, "responses"),
        ("openai:qwen3.8", {"base_url": "http://127.0.0.1:1"}, "chat/completions"),
        (f"openai:{OPENAI}", {"base_url": "https://openrouter.ai/api/v1"}, "chat/completions"),
        (f"openai:{OPENAI}", {"provider": "vllm"}, "chat/completions"),
    ],
)
def test_openais_name_picks_the_api_that_suits_the_server_and_the_model(name, settings, api):
    assert client_for(name, **settings).info.api == api


@pytest.mark.parametrize(
    "missing",
    [
        Reply(b"Not Found", 404),
        Reply({}, 405),
        Reply({"error": {"message": "Model not supported with Responses"}}, 400),
    ],
)
async def test_a_gateway_with_only_chat_completions_is_asked_for_responses_once(missing, environment):
    async with upstream(missing, HELLO, HELLO) as server:
        environment.setenv("OPENAI_BASE_URL", f"{server.url}/{missing.status}")
        answers = [(await client_for(f"openai:{OPENAI}").complete("Hi")).text for _ in range(2)]
    assert answers == ["Hello."] * 2
    assert [request.path.rpartition("/")[2] for request in server.requests] == ["responses", *["completions"] * 2]


@pytest.mark.parametrize(("status", "kind"), [(403, ProviderAuthError), (404, ProviderError)])
async def test_a_refusal_is_reported_as_it_came_if_chat_completions_cannot_take_the_request(status, kind):
    async with upstream(Reply({"error": {"message": "No access to that model."}}, status)) as server:
        client = client_for("openai:gpt-6.3-astra", provider="openai", base_url=server.url, api_key="key")
        with pytest.raises(kind, match="No access"):
            await client.complete("Hi", options=ChatOptions(tools=[ToolSpec("look")]))


async def test_one_keys_lack_of_a_scope_does_not_decide_the_api_for_other_keys():
    def answer(request, body):
        if request.path.endswith("/completions"):
            return HELLO
        if request.headers["authorization"] == "Bearer narrow":
            return Reply({"error": {"message": "Missing scopes: api.responses.write."}}, 401)
        return Responses.says("Hello.")

    async with upstream(answer=answer) as server:
        for key in ("narrow", "full", "narrow"):
            await client_for(f"openai:{OPENAI}", base_url=f"{server.url}/scopes", api_key=key).complete("Hi")
    apis = [request.path.rpartition("/")[2] for request in server.requests]
    assert apis == ["responses", "completions", "responses", "responses", "completions"]


async def test_a_server_whose_responses_api_has_worked_is_not_given_up_on():
    async with upstream(Responses.says("Hello."), Reply({"error": "No such file."}, 404)) as server:
        client = client_for(f"openai:{OPENAI}", base_url=f"{server.url}/worked")
        await client.complete("Hi")
        with pytest.raises(ProviderError, match="No such file"):
            await client.complete("Hi")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: client_for("groq:m", provider="vllm"), "names its provider already"),
        (lambda: client_for("gpt-4.1"), "provider:model"),
        (lambda: client_for("opneai:gpt-4.1"), "openrouter"),
        (lambda: client_for("azure:deployment"), "AZURE_OPENAI_ENDPOINT"),
        (lambda: OpenAIChat("m", provider="nobody"), "no provider"),
        (lambda: OpenAIChat("m", base_url="localhost:8080"), "http://"),
        (lambda: OpenAIChat("m", base_url=f"http://ada:{KEY}@box"), "credentials"),
        (lambda: OpenAIChat("m", api_key=f"{KEY}\nHost: x"), "printable"),
        (lambda: OpenAIChat("m", extra_headers={"x-key": f"{KEY}\n"}), "one line"),
        (lambda: OpenAIResponses("m", temperature=0), "ChatOptions"),
        (lambda: Anthropic(""), "name"),
        (lambda: Anthropic("m", idle_timeout=0), "positive"),
        (lambda: Anthropic("m", prompt_cache="1d"), "prompt_cache"),
    ],
)
def test_a_wrong_setting_is_named_at_once(build, message):
    with pytest.raises(UsageError, match=message) as raised:
        build()
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    "failure", [*(Reply({}, status) for status in (408, 429, 500, 529)), Reply(then="break"), Reply()]
)
async def test_passing_failures_are_retried_up_to_the_limit(failure, waits):
    async with upstream(failure, failure, HELLO, failure, failure, failure) as server:
        client = server.client(Chat, max_retries=2)
        assert (await client.complete("Hi")).text == "Hello."
        with pytest.raises(ProviderError):
            await client.complete("Hi")
    assert len(server.bodies) == 6
    assert len(set(waits)) == 5  # jitter


@pytest.mark.parametrize(
    "failure",
    [
        Reply({}, 400),
        Reply({}, 401),
        Reply({}, 429, {"retry-after": "3600"}),
        Reply({}, 307, {"location": "/elsewhere"}),
    ],
)
async def test_lasting_failures_and_redirects_are_not_tried_again(failure):
    async with upstream(failure) as server:
        with pytest.raises(ProviderError) as raised:
            await server.client(Chat, max_retries=2).complete("Hi")
    assert (raised.value.upstream_status, len(server.bodies)) == (failure.status, 1)


async def test_retry_after_is_honoured_in_each_spelling(waits):
    date = formatdate(time.time() + 55, usegmt=True)
    asked = [{"retry-after": "20"}, {"retry-after-ms": "30000"}, {"retry-after": date}, {"retry-after": "soon"}]
    for headers in asked:
        async with upstream(Reply({}, 429, headers), HELLO) as server:
            await server.client(Chat, max_retries=1).complete("Hi")
    assert (int(waits[0]), int(waits[1]), waits[2] > 1, int(waits[3])) == (20, 30, True, 0)


async def test_a_connection_is_used_again():
    async with upstream(HELLO, HELLO) as server:
        for _ in range(2):
            await server.client(Chat).complete("Hi")
        assert server.requests[0].protocol is server.requests[1].protocol


async def test_a_slow_stream_outlasts_the_idle_time_out_and_silence_does_not(monkeypatch):
    loop, skipped = asyncio.get_running_loop(), [0]
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + skipped[0])
    async with upstream(Reply(sse(chunk(content="a")), then="hang")) as server:
        async with server.client(Chat, idle_timeout=1000).stream("Hi") as stream:
            await anext(stream)
            for _ in range(5):
                skipped[0] += 600
                await server.response.write(sse(chunk(content="b")))
                assert (await anext(stream)).text == "b"
            skipped[0] += 1100
            with pytest.raises(ProviderConnectionError, match="silent for 1000 s"):
                await anext(stream)
        assert len(server.bodies) == 1


async def test_a_server_that_is_down_is_named():
    port = free_port()
    with pytest.raises(ProviderConnectionError, match=f"127.0.0.1:{port}"):
        await OpenAIChat("m", base_url=f"http://127.0.0.1:{port}/v1", max_retries=0).complete("Hi")


async def test_a_web_page_in_place_of_the_api_is_shown():
    async with upstream(Reply(b"<h1>Please sign in</h1>", headers={"content-type": "text/html"})) as server:
        with pytest.raises(ProviderError, match="Please sign in"):
            await server.client(Chat).complete("Hi")


async def test_proxy_variables_are_honoured(environment):
    async with upstream(HELLO) as proxy, upstream(HELLO) as server:
        environment.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        await server.client(Chat).complete("Through the proxy")
        environment.setenv("NO_PROXY", "127.0.0.1")
        await server.client(Chat).complete("Direct")
    assert [each.bodies[0]["messages"][0]["content"] for each in (proxy, server)] == ["Through the proxy", "Direct"]


def certificate(path):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.datetime.now(datetime.UTC),
    )
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


async def test_a_certificate_is_trusted_only_if_the_ca_variable_names_it(tmp_path):
    script = (
        "import sys; from roundel.providers import OpenAIChat; client = OpenAIChat('m', base_url=sys.argv[1]);"
        "print('aiohttp' in sys.modules, client.complete_sync('Hi').text)"
    )
    async with upstream(HELLO, tls=certificate(tmp_path / "ca.pem")) as server:
        with pytest.raises(ProviderConnectionError, match="certificate"):
            await server.client(Chat).complete("Hi")
        env = os.environ | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", script, server.url], env=env)
    assert printed.split() == [b"False", b"Hello."]


async def test_a_large_request_arrives_whole_with_its_length_also_when_it_is_retried(waits):
    text = "".join(f"{n} é " for n in range(70_000))
    async with upstream(Reply({"error": "Busy"}, 503), HELLO) as server:
        assert (await server.client(Chat, max_retries=1).complete(text)).text == "Hello."
    assert [body["messages"][0]["content"] == text for body in server.bodies] == [True, True]
    assert all(request.content_length and "transfer-encoding" not in request.headers for request in server.requests)
