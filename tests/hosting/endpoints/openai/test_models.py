from collections.abc import AsyncIterator

import openai
import pytest

from roundel import as_agent
from roundel.hosting import Caller
from roundel.stores import Filter, MemoryStore
from roundel.testing import ScriptedClient
from tests.support.agui import new_host
from tests.support.openai_endpoint import connect

HELLO = [{"role": "user", "content": "Hello"}]


def desk_host(**options):
    host = new_host(**options)
    for name, authorize in [("team/support", None), ("billing", lambda ctx: ctx.caller.user == "ada")]:

        def build(caller: Caller, name=name):
            return as_agent(ScriptedClient(otherwise=f"{name} for {caller.tenant}"))

        host.agent(name, lifetime="scoped", authorize=authorize)(build)
    return host


async def names(client):
    return [model.id async for model in client.models.list()]


async def test_model_names_the_agent_and_authorize_holds_everywhere():
    host = desk_host()
    host.map_openai("/v1")
    async with connect(host) as ada:
        bob = ada.with_options(api_key="bob")
        assert (await names(ada), await names(bob)) == (["team/support", "billing"], ["team/support"])
        assert (await bob.models.retrieve("team/support")).id == "team/support"
        response = await bob.responses.create(model="team/support", input="Hi")
        assert (await bob.responses.retrieve(response.id)).output_text == "team/support for globex"
        for client, model, error, code in [
            (bob, "billing", openai.PermissionDeniedError, "forbidden"),
            (bob, "gpt-4", openai.NotFoundError, "model_not_found"),
            (ada.with_options(api_key="nobody"), "billing", openai.AuthenticationError, "invalid_api_key"),
        ]:
            for attempt in (
                client.models.retrieve(model),
                client.chat.completions.create(model=model, messages=HELLO),
                client.responses.create(model=model, input="Hi"),
            ):
                with pytest.raises(error) as raised:
                    await attempt
                assert raised.value.code == code


async def test_a_mapped_agent_answers_to_any_name_and_is_listed_only_for_those_who_may_use_it():
    host = desk_host()
    host.map_openai("/v1", "billing")
    async with connect(host) as ada:
        assert (await ada.responses.create(model="gpt-4", input="Hi")).output_text == "billing for acme"
        assert (await names(ada), await names(ada.with_options(api_key="bob"))) == (["billing"], [])


async def test_a_selector_sees_the_model_once_on_every_route():
    host, seen = desk_host(), []

    def select(ctx):
        seen.append(ctx.request.state.model)
        return {"fast": "billing"}.get(seen[-1])

    host.map_openai("/v1", select=select)
    async with connect(host) as client:
        response = await client.responses.create(model="fast", input="Hi")
        assert (await client.responses.retrieve(response.id)).output_text == "billing for acme"
        assert await names(client) == []
    assert seen == ["fast", "fast", None]


async def test_scoped_services_close_and_an_agents_own_store_is_used():
    class Line: ...

    host, own, log = new_host(), MemoryStore(), []

    @host.service(lifetime="scoped")
    async def line() -> AsyncIterator[Line]:
        yield Line()
        log.append("closed")

    @host.agent("desk", lifetime="scoped")
    def desk(line: Line):
        return as_agent(ScriptedClient(lambda request: log.append("ran") or "Hi"))

    host.session_store("desk")(lambda: own)
    host.map_openai("/v1")
    async with connect(host) as client:
        await client.chat.completions.create(model="desk", messages=HELLO)
        [event async for event in await client.responses.create(model="desk", input="Hi", stream=True)]
        assert log == ["ran", "closed"] * 2
        counts = [len((await store.find_sessions(Filter())).sessions) for store in (own, host.store)]
    assert counts == [1, 0]
