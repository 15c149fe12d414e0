"""`Jwt` with organisations, and with tokens in the shapes that hosted issuers document."""

import logging
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from starlette.requests import Request
from starlette.responses import JSONResponse

from roundel import as_agent
from roundel.errors import UsageError
from roundel.hosting import Caller, Jwt
from roundel.testing import ScriptedClient
from tests.support.agui import Client, hosted, user
from tests.support.serving import serve

KEY = rsa.generate_private_key(65537, 2048)
ISSUER = "https://issuer.example"


def token(claims, kid=None):
    whole = {"iss": ISSUER, "sub": "ada", "exp": time.time() + 600} | claims
    return jwt.encode(whole, KEY, "RS256", kid and {"kid": kid})


def auth(**settings):
    key = None if "jwks_url" in settings else KEY.public_key()
    return Jwt(key, **{"issuer": ISSUER, "algorithms": ["RS256"]} | settings)


async def caller(check, claims, kid=None):
    header = (b"authorization", f"Bearer {token(claims, kid)}".encode())
    return await check(Request({"type": "http", "headers": [header]}))


def published(*entries):
    """Serves the one key under each entry's id."""
    public = jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
    return serve(JSONResponse({"keys": [public | entry for entry in entries]}), lifespan="off")


ORGANISATIONS = {
    "org_id": {"org_id": "acme"},
    "o.id": {"o": {"id": "acme", "rol": "admin"}},
    "organization": {"organization": ["acme"]},
    "organization_id": {"organization_id": "acme"},
    "org_code": {"org_code": "acme"},
    "org_uuid": {"org_uuid": "acme"},
    "activeOrganizationId": {"activeOrganizationId": "acme"},
    "tid": {"tid": "acme"},
    "tenantId": {"tenantId": "acme"},
    "custom:tenant_id": {"custom:tenant_id": "acme"},
    "https://desk.example/tenant": {"https://desk.example/tenant": "acme"},
    "app_metadata.tenant_id": {"app_metadata": {"provider": "email", "tenant_id": "acme"}},
    "firebase.tenant": {"firebase": {"tenant": "acme"}},
}


@pytest.mark.parametrize("name", ORGANISATIONS)
async def test_a_token_with_an_organisation_is_refused_until_the_host_says_what_it_means(name, caplog):
    claims = {"aud": "desk"} | ORGANISATIONS[name]
    undecided = auth(audience="desk")
    assert await caller(undecided, claims) is None
    assert await caller(undecided, claims | {"tenant": "north"}) is None
    [advice] = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert f"tenant_claim={name!r}" in advice
    assert await caller(auth(audience="desk", tenant_claim=name), claims) == Caller("ada", "acme")
    assert await caller(auth(audience="desk", tenant_claim=False), claims) == Caller("ada")


@pytest.mark.parametrize("claims", [{"org_id": None}, {"organization": []}, {"origin_jti": "x", "https://a.org/x": 1}])
async def test_a_token_that_names_no_organisation_needs_no_setting(claims):
    assert await caller(auth(audience="desk"), {"aud": "desk"} | claims) == Caller("ada")


async def test_one_user_in_two_organisations_has_two_sets_of_threads():
    model = ScriptedClient(otherwise="Ok")
    async with hosted(as_agent(model), auth=auth(audience="desk", tenant_claim="org_id")) as client:
        for name in ("acme", "globex"):
            await Client(client.http, client.url, token({"aud": "desk", "org_id": name})).run(user(name))
    assert len(model.requests[1].messages) == 1


@pytest.mark.parametrize("tenant", [{}, {"tenant": "north"}])
async def test_saying_that_organisations_are_not_tenants_keeps_stored_threads(tenant, tmp_path):
    model = ScriptedClient(otherwise="Ok")
    before = (auth(audience="desk"), {})
    after = (auth(audience="desk", tenant_claim=False), {"org_id": "acme"})
    for number, (check, claims) in enumerate([before, after]):
        async with hosted(as_agent(model), auth=check, store=f"sqlite:///{tmp_path}/threads.db") as client:
            await Client(client.http, client.url, token({"aud": "desk"} | tenant | claims)).run(user(str(number)))
    assert len(model.requests[1].messages) == 3


async def test_a_clock_that_is_a_few_seconds_ahead_is_allowed_for():
    check = auth(audience="desk")
    assert await caller(check, {"aud": "desk", "iat": time.time() + 3, "nbf": time.time() + 3})
    assert await caller(check, {"aud": "desk", "exp": time.time() - 60}) is None


async def test_auth0():
    claims = {
        "aud": ["https://desk.example", "https://issuer.example/userinfo"],
        "azp": "spa",
        "scope": "openid",
        "org_id": "org_1",
        "permissions": ["refunds:approve"],
        "https://desk.example/roles": ["staff"],
    }
    scope_claims = ["permissions", "https://desk.example/roles"]
    check = auth(audience="https://desk.example", tenant_claim="org_id", scope_claims=scope_claims)
    assert await caller(check, claims) == Caller("ada", "org_1", {"refunds:approve", "staff"})
    assert await caller(check, claims | {"aud": "spa"}) is None


async def test_roles_and_permissions_are_scopes_only_where_the_host_says_so():
    claims = {"aud": "desk", "scope": "chat", "roles": ["admin"], "permissions": ["admin"]}
    assert (await caller(auth(audience="desk"), claims)).scopes == {"chat"}


async def test_cognito():
    claims = {"client_id": "web", "token_use": "access", "cognito:groups": ["staff"], "scope": "openid"}
    check = auth(client="web", scope_claims=["cognito:groups"])
    assert await caller(check, claims) == Caller("ada", None, {"staff"})
    assert await caller(check, claims | {"client_id": "another app"}) is None
    assert await caller(check, claims | {"aud": "https://another-api.example"}) is None
    assert await caller(check, {"aud": "web", "token_use": "id"}) is None


async def test_clerk():
    personal = {"azp": "https://app.example", "v": 2, "sts": "active"}
    member = personal | {"o": {"id": "org_1", "rol": "admin", "slg": "acme"}}
    settings = {"client": ["https://app.example", "https://admin.example"], "tenant_claim": "o.id"}
    check = auth(**settings)
    assert await caller(check, member) == Caller("ada", "org_1")
    assert await caller(check, member | {"azp": "https://app.example.net"}) is None
    assert await caller(check, member | {"azp": None}) is None
    assert await caller(check, member | {"sts": "pending"}) is None
    assert await caller(check, personal) is None

    lenient = auth(**settings, require_tenant=False)
    assert await caller(lenient, personal) == Caller("ada")
    assert await caller(lenient, personal | {"org_id": "org_1"}) is None


async def test_supabase():
    claims = {"aud": "authenticated", "app_metadata": {"tenant_id": 7}, "user_metadata": {"tenant_id": 8}}
    check = auth(audience="authenticated", tenant_claim="app_metadata.tenant_id")
    assert await caller(check, claims) == Caller("ada", "7")
    assert await caller(check, claims | {"aud": "anon"}) is None


async def test_keycloak():
    claims = {
        "aud": "account",
        "azp": "desk.web",
        "realm_access": {"roles": ["staff"]},
        "resource_access": {"desk.web": {"roles": ["approver"]}, "desk": {"roles": ["admin"]}},
    }
    async with published({"kid": "enc", "use": "enc", "alg": "RSA-OAEP"}, {"kid": "sig", "use": "sig"}) as url:
        scope_claims = ["realm_access.roles", "resource_access.desk.web.roles"]
        check = auth(
            jwks_url=url, audience="account", client="desk.web", tenant_claim="organization", scope_claims=scope_claims
        )
        for one in (["acme"], {"acme": {"id": "1"}}):
            found = await caller(check, claims | {"organization": one}, "sig")
            assert found == Caller("ada", "acme", {"staff", "approver"})
        for unclear in (["acme", "globex"], {"acme": {}, "globex": {}}, {"id": "acme"}):
            assert await caller(check, claims | {"organization": unclear}, "sig") is None
        assert await caller(check, claims | {"organization": ["acme"], "azp": "wiki"}, "sig") is None
        assert await caller(check, claims | {"organization": ["acme"]}, "enc") is None


ENTRA = "https://login.example/{tenantid}/v2.0"
ACME, GLOBEX = "aaaaaaaa-0000-1111-2222-333333333333", "bbbbbbbb-0000-1111-2222-333333333333"


def from_directory(tid):
    return {"iss": ENTRA.format(tenantid=tid), "tid": tid, "aud": "api", "oid": "u1", "roles": ["staff"]}


async def test_entra_with_an_issuer_for_each_directory():
    keys = [{"kid": "any", "issuer": ENTRA}, {"kid": "globex", "issuer": ENTRA.format(tenantid=GLOBEX)}]
    async with published(*keys) as url:
        check = auth(jwks_url=url, issuer=ENTRA, audience="api", user_claim="oid", scope_claims=["roles"])
        assert await caller(check, from_directory(ACME), "any") == Caller("u1", ACME, {"staff"})
        assert await caller(check, from_directory(GLOBEX), "globex") == Caller("u1", GLOBEX, {"staff"})
        assert await caller(check, from_directory(ACME), "globex") is None
        assert await caller(check, from_directory(ACME) | {"tid": GLOBEX}, "any") is None
        assert await caller(check, from_directory(ACME) | {"aud": "graph"}, "any") is None
        assert await caller(check, from_directory("{tenantid}"), "any") is None


async def test_entra_with_one_directory_has_no_tenant():
    check = auth(issuer=ENTRA.format(tenantid=ACME), audience="api")
    assert await caller(check, from_directory(ACME)) == Caller("ada")
    assert await caller(check, from_directory(GLOBEX)) is None


@pytest.mark.parametrize(
    "settings",
    [
        {"client": ""},
        {"client": []},
        {"client": "web", "audience": ""},
        {"client": "web", "tenant_claim": ""},
        {"client": "web", "tenant_claim": True},
        {"client": "web", "tenant_claim": "user_metadata.org"},
        {"client": "web", "issuer": ENTRA, "tenant_claim": False},
        {"client": "web", "issuer": ENTRA, "tenant_claim": "org_id"},
    ],
    ids=str,
)
def test_settings_that_would_mix_up_callers_are_refused(settings):
    with pytest.raises(UsageError, match="Jwt needs"):
        auth(**settings)
