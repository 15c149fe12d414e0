"""OAuth through the SDK's own providers, against an authorization server on loopback."""

from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from mcp.client.oauth import ClientCredentialsAuth, InMemoryOAuthStore, OAuthApp
from starlette.requests import Request
from starlette.responses import JSONResponse

from roundel import as_agent
from roundel.hosting import ApiKeys, Caller
from roundel.testing import ScriptedClient, call
from roundel.tools.mcp import McpServer
from tests.support.agui import Client, hosted, user
from tests.support.serving import serve
from tests.tools import mcp_shop
from tests.tools.mcp_site import relaying, result

# One user name in two tenants.
CALLERS = {"ada": Caller("ada", "acme"), "bob": Caller("ada", "globex")}


class Protected:
    """The shop behind OAuth. A code is also its token, which `whoami` gives back."""

    def __init__(self):
        self.app, self.tokens = mcp_shop.build([]).streamable_http_app(), set()

    async def __call__(self, scope, receive, send):
        app = self.app
        if scope["type"] == "http":
            request = Request(scope, receive)
            token = request.headers.get("authorization", "").removeprefix("Bearer ")
            if token in self.tokens and scope["path"] == "/mcp":
                scope["headers"] = [*scope["headers"], (b"x-tenant", token.encode())]
            else:
                app = await self.answer(request)
        await app(scope, receive, send)

    async def answer(self, request):
        path = request.url.path
        if path.startswith("/.well-known/oauth-protected-resource"):
            return JSONResponse({"resource": self.url, "authorization_servers": [self.issuer]})
        if path == "/.well-known/oauth-authorization-server":
            endpoints = {
                f"{name}_endpoint": f"{self.issuer}/{name}" for name in ("authorization", "token", "registration")
            }
            supported = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            return JSONResponse({"issuer": self.issuer} | endpoints | supported)
        if path == "/registration":
            return JSONResponse(await request.json() | {"client_id": "desk", "token_endpoint_auth_method": "none"}, 201)
        if path == "/token":
            [token] = parse_qs((await request.body()).decode()).get("code", ["machine"])
            self.tokens.add(token)
            return JSONResponse({"access_token": token, "token_type": "Bearer"})
        return JSONResponse({}, 401, {"www-authenticate": "Bearer"})


@pytest.fixture
async def shop():
    async with serve(protected := Protected()) as url:
        protected.issuer, protected.url = url, f"{url}/mcp"
        yield protected


@pytest.fixture
def oauth(shop):
    return OAuthApp("Desk", store=InMemoryOAuthStore(), redirect_uri=shop.issuer + "/oauth/{issuer_hash}/callback")


async def sign_in(auth, code):
    started = await auth.start_authorization(session_id="browser")
    query = parse_qs(urlsplit(started.url).query)
    callback = f"{query['redirect_uri'][0]}?{urlencode({'code': code, 'state': query['state'][0]})}"
    await auth.finish_authorization(callback, session_id="browser")


@pytest.mark.parametrize("shared", [False, True])
async def test_each_caller_signs_in_and_is_served_with_their_own_token(shop, oauth, shared):
    server = McpServer.http(shop.url, auth=oauth, shared=shared)
    async with server, hosted(as_agent(relaying("whoami"), tools=[server]), auth=ApiKeys(CALLERS)) as ada:
        bob = Client(ada.http, ada.url, "bob")
        await sign_in(server.auth_of(CALLERS["ada"]), "acme-token")
        assert (await ada.run(user("1"))).text == "acme-token"
        assert (await bob.run(user("1"))).last["code"] == "tool_server_sign_in"
        await sign_in(server.auth_of(CALLERS["bob"]), "globex-token")
        assert (await bob.run(user("2"))).text == "globex-token"
        assert (await ada.run(user("2"))).text == "acme-token"
        await server.auth_of(CALLERS["ada"]).delete_tokens()
        assert (await ada.run(user("3"))).last["code"] == "tool_server_sign_in"


async def test_a_call_whose_token_was_revoked_is_known_not_to_have_run(shop, oauth):
    def revoke_and_call(request):
        shop.tokens.clear()
        return call("whoami")

    async with McpServer.http(shop.url, auth=oauth) as server:
        await sign_in(server.auth_of(None), "token")
        reply = await as_agent(ScriptedClient(revoke_and_call, "Sorry."), tools=[server]).run("Go")
    assert "not run: the user must sign in" in reply.messages[1].tool_results[0].content


async def test_one_persons_tokens_never_serve_a_second_caller(shop, oauth, caplog):
    await sign_in(personal := oauth.auth(shop.url, user_id="me"), "mine")
    server = McpServer.http(shop.url, auth=personal)
    async with server, hosted(as_agent(relaying("whoami"), tools=[server])) as ada:
        assert (await ada.run(user("1"))).text == "mine"
        assert (await Client(ada.http, ada.url, "bob").run(user("1"))).last["type"] == "RUN_ERROR"
    assert "auth=OAuthApp" in caplog.text


async def test_a_service_signs_in_with_its_own_credentials(shop):
    auth = ClientCredentialsAuth(shop.url, issuer=shop.issuer, client_id="desk", client_secret="s", scopes=[])
    async with McpServer.http(shop.url, auth=auth) as server:
        assert await result(server, "whoami") == "machine"
