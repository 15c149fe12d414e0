"""Every route of the admin API, as each kind of caller, from the same tenant and from another."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from roundel.hosting import Caller
from roundel.hosting.endpoints.admin import OPERATIONS
from tests.hosting.endpoints.admin.office import (
    ALL_TENANTS,
    APPROVE,
    EVERY_SCOPE,
    KNOWLEDGE,
    READ,
    USAGE,
    WRITE,
    Office,
    refusal,
)


@dataclass
class Rule:
    """What a route needs, written apart from the routes' own declarations.

    `query` and `body` aim it at a shop. A `listing` that is aimed nowhere must show only what is within reach.
    `prepare` makes ready for a caller to succeed.
    """

    needs: set[str]
    query: Callable = lambda shop: {}
    body: Callable = lambda shop: None
    audited_as: str | None = None
    listing: bool = False
    prepare: Callable | None = None


def listing(scope):
    return Rule({scope}, query=lambda shop: {"tenant": shop.tenant}, listing=True)


def of_knowledge(body=None, **query):
    return Rule({KNOWLEDGE}, query=lambda shop: {"tenant": shop.tenant, **query}, body=lambda shop: body)


async def take_over(office, shop, by):
    await office.host.thread("desk", "order/1", owner=shop.ada).take_over(by=by)


ABOUT_NOBODY = {"GET /me", "GET /openapi.json"}
INBOX = {"GET /approvals", "GET /requests", "GET /approvals/{id:path}", "POST /approvals/{id:path}/decision"}
RULES = {
    "GET /threads": listing(READ),
    "GET /runs": listing(READ),
    "GET /feedback": listing(READ),
    "GET /audit": listing(READ),
    "GET /usage": listing(USAGE),
    "GET /usage.csv": listing(USAGE),
    "GET /budgets": Rule({USAGE}, query=lambda shop: {"tenant": shop.tenant}),
    "GET /threads/{key}": Rule({READ}, audited_as="read"),
    "GET /threads/{key}/messages": Rule({READ}, query=lambda shop: {"before": shop.before}, audited_as="read"),
    "GET /threads/{key}/branches": Rule({READ}, audited_as="read"),
    "GET /threads/{key}/events": Rule({READ}, audited_as="watch"),
    "GET /threads/{key}/files/rf_{file}": Rule({READ}, audited_as="read"),
    "GET /threads/{key}/export": Rule({READ}, audited_as="export"),
    "GET /threads/{key}/runs/{run:path}/trace": Rule({READ}, audited_as="trace"),
    "GET /threads/{key}/runs/{run:path}/prompt": Rule({READ}, query=lambda shop: {"span": 0}, audited_as="trace"),
    "POST /threads/{key}/take-over": Rule({WRITE}, body=lambda shop: {}, audited_as="take_over"),
    "POST /threads/{key}/say": Rule({WRITE}, body=lambda shop: {"text": "Hi"}, audited_as="say", prepare=take_over),
    "POST /threads/{key}/hand-back": Rule({WRITE}, body=lambda shop: {}, audited_as="hand_back", prepare=take_over),
    "DELETE /threads/{key}": Rule({WRITE}, audited_as="delete"),
    "GET /knowledge": of_knowledge(),
    "GET /knowledge/{name}/documents": of_knowledge(),
    "GET /knowledge/{name}/search": of_knowledge(query="returns"),
    "POST /knowledge/{name}/documents": of_knowledge({"id": "returns", "text": "Send it back."}),
    "DELETE /knowledge/{name}/documents/{document:path}": of_knowledge(),
    "POST /erasures/user": Rule({WRITE}, body=lambda shop: {"tenant": shop.tenant, "user": "ada"}, audited_as="erase"),
    "POST /erasures/tenant": Rule({WRITE, KNOWLEDGE}, body=lambda shop: {"tenant": shop.tenant}, audited_as="erase"),
}
ROUTES = [f"{each.method} {each.path}" for each in OPERATIONS]


def callers(shop, needs):
    """Each kind of caller, with the status that they must get. 200 stands for any success."""
    kinds = [(None, 401), (shop.ada, 403)]
    sets = [set(), *({scope} for scope in sorted(EVERY_SCOPE)), *(EVERY_SCOPE - {scope} for scope in sorted(needs))]
    for scopes in {frozenset(each) for each in [*sets, needs]}:
        for tenant in (shop.tenant, "rival", None):
            for wider in (set(), {ALL_TENANTS}):
                is_in_reach = tenant == shop.tenant or wider
                status = 403 if not needs <= scopes else 200 if is_in_reach else 404
                kinds.append((Caller("sam", tenant, scopes | wider), status))
    return [*kinds, (Caller("ada", "rival", EVERY_SCOPE), 404), (Caller("sam", shop.tenant.upper(), EVERY_SCOPE), 404)]


def path_in(shop, path):
    path = path.replace(":path", "")
    return path.format(key=shop.key, file=shop.file, run="run/1", id=shop.approval, name="articles", document="a")


async def everything_of(office, shop):
    thread = await office.host.thread("desk", "order/1", owner=shop.ada).read()
    return thread, await office.audited(shop.tenant), await office.host.usage.report(tenant=shop.tenant, by=["user"])


def test_every_route_has_a_rule():
    assert sorted(ROUTES) == sorted([*RULES, *INBOX, *ABOUT_NOBODY])
    served = [route for route in Office().host._router.routes if route.path.startswith("/admin")]
    assert len(served) == len(ROUTES)


@pytest.mark.parametrize("route", [each for each in ROUTES if each not in INBOX | ABOUT_NOBODY])
async def test_only_staff_with_the_scope_in_that_tenant_get_through(route):
    rule = RULES[route]
    method, path = route.split()

    async def attempt(caller, shop):
        return await office.send(caller, method, path_in(shop, path), rule.body(shop), **rule.query(shop))

    async with Office().open() as office:
        shop = await office.new_shop()
        kinds = callers(shop, rule.needs)
        before = await everything_of(office, shop)
        for caller, status in kinds:
            if status != 200:
                assert (await attempt(caller, shop)).status_code == status, caller
            if status == 404 and rule.listing:
                assert shop.tenant not in (await office.send(caller, method, path)).text, caller
        assert await everything_of(office, shop) == before

        for caller in [caller for caller, status in kinds if status == 200]:
            if method != "GET":
                own_tenant = caller.tenant == kinds[1][0].tenant
                shop = await office.new_shop()
                caller = Caller(caller.user, shop.tenant if own_tenant else caller.tenant, caller.scopes)
            if rule.prepare:
                await rule.prepare(office, shop, caller)
            earlier = await office.audited(shop.tenant)
            response = await attempt(caller, shop)
            assert response.is_success, (caller, response.text)
            if rule.listing:
                assert shop.tenant in response.text
                assert shop.tenant in (await office.send(caller, method, path)).text
            added = [(each.action, each.by) for each in (await office.audited(shop.tenant))[len(earlier) :]]
            assert added == ([(rule.audited_as, Caller(caller.user, caller.tenant))] if rule.audited_as else [])


async def test_only_an_approver_of_the_owners_tenant_sees_and_decides_an_approval():
    async with Office().open() as office:
        shop = await office.new_shop()
        path = f"/approvals/{shop.approval}/decision"
        assert (await office.send(None, "GET", "/approvals")).status_code == 401
        assert (await office.send(None, "POST", path, {"approved": True})).status_code == 401
        kinds = [caller for caller, _ in callers(shop, {APPROVE}) if caller]
        approvers = [each for each in kinds if each.tenant == shop.tenant and APPROVE in each.scopes]
        for caller in [*kinds, Caller("ada", shop.tenant, EVERY_SCOPE | {ALL_TENANTS})]:
            assert len((await office.get(caller, "/approvals"))["items"]) == (caller in approvers), caller
            read = await office.send(caller, "GET", f"/approvals/{shop.approval}")
            assert read.status_code == (200 if caller in approvers else 404), caller
            for approved in () if caller in approvers else (True, False):
                response = await office.send(caller, "POST", path, {"approved": approved})
                assert refusal(response) == (404, "approval_not_found"), caller
        assert office.paid == []
        assert len({(await office.post(caller, path, approved=True))["runId"] for caller in approvers}) == 1


async def test_only_those_who_may_take_over_see_and_dismiss_a_request_for_a_person():
    async with Office().open() as office:
        shop = await office.new_shop()
        [request] = (await office.get(shop.staff(), "/requests"))["items"]
        path = f"/approvals/{request['id']}/decision"
        for caller, status in callers(shop, {WRITE}):
            response = await office.send(caller, "GET", "/requests")
            assert response.status_code == (200 if status == 404 else status), caller
            assert (request["id"] in response.text) == (status == 200), caller
            read = await office.send(caller, "GET", f"/approvals/{request['id']}")
            assert read.is_success == (status == 200), caller
            if status != 200:
                assert (await office.send(caller, "POST", path, {"approved": False})).status_code in (401, 404)
        await office.post(shop.staff(WRITE), path, approved=False)
        assert (await office.get(shop.staff(), "/requests"))["items"] == []


@pytest.mark.parametrize("refuses", ["auth", "host", "mapping"])
async def test_the_hosts_auth_and_authorize_hold_on_every_route(refuses):
    def authorize(ctx):
        return ctx.caller.user != "eve"

    office = Office(authorize=authorize if refuses == "host" else None)
    office.host.map_admin("/narrow", authorize=authorize if refuses == "mapping" else None)
    async with office.open(path="/narrow"):
        shop = await office.new_shop()
        caller = None if refuses == "auth" else shop.staff(user="eve")
        for method, path in map(str.split, ROUTES):
            response = await office.send(caller, method, path_in(shop, path), {})
            assert response.status_code == (401 if refuses == "auth" else 403), path


async def test_an_agents_authorize_holds_on_every_route_and_in_every_listing():
    async with Office(agents_authorize=lambda ctx: ctx.caller.user != "eve").open() as office:
        shop = await office.new_shop()
        eve = shop.staff(user="eve")
        for route, rule in RULES.items():
            method, path = route.split()
            if "{key}" in path:
                response = await office.send(eve, method, path_in(shop, path), rule.body(shop), **rule.query(shop))
                assert response.status_code == 403, route
        for path in ("/threads", "/runs", "/feedback", "/audit", "/usage", "/budgets", "/approvals", "/requests"):
            assert (await office.get(shop.staff(), path, by="agent"))["items"], path
            assert (await office.get(eve, path, by="agent"))["items"] == [], path
        response = await office.send(eve, "POST", f"/approvals/{shop.approval}/decision", {"approved": True})
        assert response.status_code == 403
        assert office.paid == []
