import asyncio
import time
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from roundel import as_agent
from roundel.errors import UsageError
from roundel.hosting import ApiKeys, Caller, Host, Jwt, RequestError, SingleUser
from roundel.testing import ScriptedClient
from tests.support.agui import CALLERS, Client, hosted, user
from tests.support.serving import serve

SECRET = "s" * 64
CHECKS = {"issuer": "issuer", "audience": "desk", "algorithms": ["HS256"]}


def request(headers, peer="127.0.0.1"):
    """A request that is never sent."""
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    return Request({"type": "http", "headers": pairs, "client": peer and (peer, 1)})


def token(key=SECRET, algorithm="HS256", kid=None, **claims):
    claims = {"sub": "ada", "iss": "issuer", "aud": "desk", "exp": time.time() + 600} | claims
    present = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present, key, algorithm, kid and {"kid": kid})


def bearer(token):
    return request({"authorization": f"Bearer {token}"})


def agent():
    return as_agent(ScriptedClient(otherwise="Ok"))


def test_a_host_needs_auth():
    with pytest.raises(TypeError, match="auth"):
        Host()
    for auth in ("key", SingleUser):
        with pytest.raises(UsageError, match="needs auth"):
            Host(auth=auth)


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"authorization": "Bearer ada"}, "ada"),
        ({"authorization": "bearer bob"}, "bob"),
        ({"x-api-key": "bob"}, "bob"),
        ({}, None),
        ({"authorization": "Bearer "}, None),
        ({"authorization": "Basic ada"}, None),
        ({"authorization": "Bearer ADA"}, None),
        ({"x-api-key": "é"}, None),
    ],
)
async def test_an_api_key_names_its_caller(headers, name):
    assert await ApiKeys(CALLERS)(request(headers)) == CALLERS.get(name)


@pytest.mark.parametrize("key", ["", " ", None])
def test_a_blank_api_key_is_refused(key):
    with pytest.raises(UsageError, match="blank"):
        ApiKeys({key: CALLERS["ada"]})


def test_scopes_in_a_string_match_only_whole_words():
    scopes = Caller(user="ada", scopes="chat not-admin").scopes
    assert "chat" in scopes and "admin" not in scopes


async def test_a_token_becomes_a_caller():
    auth = Jwt(SECRET, **CHECKS)
    assert await auth(bearer(token(tenant="acme", scope="a b"))) == Caller("ada", "acme", {"a", "b"})
    auth = Jwt(SECRET, **CHECKS, user_claim="email", tenant_claim="org")
    assert await auth(bearer(token(email="a@b", org=7, scp=["a"]))) == Caller("a@b", "7", {"a"})
    assert await auth(bearer(token(email="a@b"))) is None


@pytest.mark.parametrize(
    "fault",
    [
        *({claim: None} for claim in ("exp", "iss", "aud", "sub")),
        {"exp": 1},
        {"nbf": 2**40},
        {"iss": "issue"},
        {"aud": "another service"},
        {"tenant": ["acme"]},
        {"scope": 5},
        {"key": "x" * 64},
        {"algorithm": "HS512"},
        {"key": None, "algorithm": "none"},
    ],
    ids=str,
)
async def test_a_faulty_token_is_refused(fault):
    assert await Jwt(SECRET, **CHECKS)(bearer(token(**fault))) is None


@pytest.mark.parametrize(
    "fault",
    [{"key": None}, {"issuer": ""}, {"audience": None}, *({"algorithms": each} for each in ([], "HS256", ["none"]))],
)
def test_jwt_refuses_settings_that_would_let_other_tokens_pass(fault):
    with pytest.raises(UsageError, match="Jwt needs"):
        Jwt(**{"key": SECRET} | CHECKS | fault)


@pytest.fixture
async def issuer(monkeypatch):
    """A key server on loopback, and a clock that the test moves."""
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
    issuer = SimpleNamespace(published=["old"], fetches=0, now=0.0)
    monkeypatch.setattr("roundel.hosting.signing_keys.time", SimpleNamespace(monotonic=lambda: issuer.now))

    async def app(scope, receive, send):
        issuer.fetches += 1
        to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        published = [to_jwk(keys[name].public_key(), as_dict=True) | {"kid": name} for name in issuer.published]
        await JSONResponse({"keys": published}, 200 if published else 500)(scope, receive, send)

    async with serve(app, lifespan="off") as url:
        issuer.auth = Jwt(jwks_url=url, **CHECKS | {"algorithms": ["ES256", "RS256"]})
        issuer.token = lambda name, kid=None: token(keys[name], "ES256", kid or name)
        issuer.check = lambda *names: issuer.auth(bearer(issuer.token(*names)))
        yield issuer


async def test_a_host_serves_tokens_signed_with_a_published_key(issuer):
    async with hosted(agent(), auth=issuer.auth) as client:
        assert (await Client(client.http, client.url, issuer.token("old")).run(user("1"))).text == "Ok"
        for bad in (issuer.token("new", "old"), token(kid="old"), "not.a.token"):
            response = await Client(client.http, client.url, bad).post(user("2"))
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


async def test_unknown_key_ids_do_not_cause_a_fetch_each(issuer):
    callers = await asyncio.gather(issuer.check("old"), *(issuer.check("new", str(n)) for n in range(20)))
    assert (callers, issuer.fetches) == ([Caller("ada")] + [None] * 20, 1)


async def test_a_new_key_is_picked_up_and_a_withdrawn_one_is_dropped(issuer):
    assert await issuer.check("old")
    issuer.published, issuer.now = ["old", "new"], 11
    assert await issuer.check("new")
    issuer.published, issuer.now = ["new"], 400
    assert await issuer.check("old") is None


async def test_known_keys_outlast_a_short_outage_but_not_a_long_one(issuer):
    assert await issuer.check("old")
    issuer.published, issuer.now = [], 400
    assert await issuer.check("old")
    issuer.now = 4000
    with pytest.raises(RequestError, match="cannot be checked"):
        await issuer.check("old")


@pytest.mark.parametrize(
    ("headers", "peer", "allowed"),
    [
        ({}, "127.0.0.1", True),
        ({"host": "[::1]:8000"}, "::1", True),
        ({"origin": "http://localhost:8000"}, "::ffff:127.0.0.1", True),
        ({"origin": "http://localhost:3000"}, "127.0.0.1", True),
        ({}, "192.0.2.1", False),
        ({}, None, False),
        *(({name: "x"}, "127.0.0.1", False) for name in ("forwarded", "via", "x-forwarded-for", "x-real-ip")),
        *(({"host": host}, "127.0.0.1", False) for host in ("", "a.example", "localhost.example", "a@localhost", "[")),
        *(({"origin": each}, "127.0.0.1", False) for each in ("null", "http://a.example", "http://localhost:9")),
    ],
)
async def test_single_user_admits_only_direct_requests_from_this_machine(headers, peer, allowed):
    auth = SingleUser(origins=["http://localhost:3000"])
    assert bool(await auth(request({"host": "localhost:8000"} | headers, peer))) == allowed


async def test_single_user_behind_a_real_server():
    async with hosted(agent(), auth=SingleUser()) as client:
        assert (await client.run(user("1"))).text == "Ok"
        assert (await client.post(user("2"), headers={"x-forwarded-for": "127.0.0.1"})).status_code == 401


@pytest.mark.parametrize(
    ("named", "allowed"), [([], False), (["https://b.example"], False), (["https://a.example"], True)]
)
async def test_cors_is_off_until_an_origin_is_named(named, allowed):
    origin = {"origin": "https://a.example"}
    asks = origin | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    async with hosted(agent(), cors_origins=named) as client:
        responses = [await client.http.options(client.url, headers=asks), await client.post(user("1"), headers=origin)]
    assert ["access-control-allow-origin" in response.headers for response in responses] == [allowed] * 2


@pytest.mark.parametrize(
    ("kind", "status"),
    [("text/plain", 415), ("text/plain; application/json", 415), ("", 415), ("Application/JSON; charset=utf-8", 200)],
)
async def test_a_run_needs_a_json_content_type(kind, status):
    async with hosted(agent()) as client:
        response = await client.post(user("1"), headers={"content-type": kind})
    assert response.status_code == status


async def test_auth_may_refuse_with_starlettes_http_exception():
    async def auth(request):
        raise HTTPException(401, "Sign in first.")

    async with hosted(as_agent(ScriptedClient()), auth=auth) as client:
        response = await client.post(user("u1"))
    assert (response.status_code, response.json()["error"]["message"]) == (401, "Sign in first.")
