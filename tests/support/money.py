"""Scripted models that claim to be somebody's, and hosts that price them. Nothing is sent to those addresses."""

import time
from contextlib import asynccontextmanager
from decimal import Decimal
from uuid import uuid4

from roundel import ClientInfo, Message, Response, Usage
from roundel.stores import UsageRow
from roundel.testing import ScriptedClient
from tests.support.agui import new_host

PRICES = {"mine": {"input": 1000, "output": 2000}}
"""A thousand tokens of input cost a dollar."""


class Model(ScriptedClient):
    def __init__(self, *replies, otherwise=None, provider="own", model="mine", address=None):
        super().__init__(*replies, otherwise=otherwise)
        self._info = ClientInfo(provider, model, address)

    @property
    def info(self):
        return self._info


def using(*tokens, parts="ok", model="mine", **fields):
    """A reply that reports this usage."""
    return lambda request: Response([Message("assistant", parts)], usages=[Usage(*tokens, model=model, **fields)])


def costing(dollars, parts="ok"):
    return using(round(dollars * 1000), parts=parts)


def calls(count, cost, *, tenant="acme", user="ada", at=None):
    """Rows for the usage table, of ten tokens each."""
    usage = Usage(10, model="mine", cost=None if cost is None else Decimal(cost))
    return [UsageRow(uuid4().hex, at or time.time(), tenant, user, "desk", "", usage) for _ in range(count)]


@asynccontextmanager
async def serving(factory, **options):
    host = new_host(**{"prices": PRICES} | options)
    host.agent("desk", lifetime="scoped")(factory)
    host.map_agui("/agui", "desk")
    async with host.lifespan():
        yield host


def say(host, caller, agent="desk"):
    return host.thread(agent, uuid4().hex, owner=caller).run("Hello")
