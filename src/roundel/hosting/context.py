"""A request once its caller is known."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from starlette.requests import Request

from roundel.content.caller import Caller
from roundel.runtime.scope import Scope


@dataclass(frozen=True, slots=True)
class RequestContext:
    """What `select` and `authorize` are given. `await ctx.services.get(Tenant)` resolves from the request's scope."""

    request: Request
    caller: Caller
    services: Scope


Authorize: TypeAlias = Callable[[RequestContext], bool | Awaitable[bool]]
