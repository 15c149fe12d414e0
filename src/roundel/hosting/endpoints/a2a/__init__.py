"""A2A 1.0 over JSON-RPC. A context is a thread, and a task is one turn in it."""

from collections import abc
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.routing import Route

from roundel.errors import RequestError
from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.a2a import manage, send
from roundel.hosting.endpoints.a2a.card import CARD_PATH, Card
from roundel.hosting.endpoints.a2a.listing import Listing
from roundel.hosting.endpoints.a2a.rpc import Call, protocol_error, read_envelope, refusal
from roundel.hosting.gate import Endpoint, Gate, Visit
from roundel.runtime.failures import report

_Method = abc.Callable[[Call], abc.Awaitable[Response | None]]


def routes(
    gate: Gate,
    mapping: Mapping,
    *,
    detach: bool = False,
    public_url: str | None = None,
    card: abc.Mapping[str, Any] | None = None,
) -> list[Route]:
    """The JSON-RPC route and the agent card. With `detach`, tasks go on when their client leaves."""
    methods: dict[str, _Method] = {
        "SendMessage": partial(send.send_message, detach=detach, streaming=False),
        "SendStreamingMessage": partial(send.send_message, detach=detach, streaming=True),
        "GetTask": manage.get_task,
        "ListTasks": Listing().serve,
        "CancelTask": manage.cancel_task,
        "SubscribeToTask": manage.subscribe,
    }
    rpc = Endpoint(gate, mapping, partial(_serve, methods), refusal)
    agent_card = Endpoint(gate, mapping, Card(gate, public_url, card).serve)
    return [
        Route(mapping.path or "/", rpc, methods=["POST"]),
        Route(mapping.path + CARD_PATH, agent_card, methods=["GET"]),
    ]


async def _serve(methods: dict[str, _Method], visit: Visit) -> Response | None:
    access = await visit.choose()
    given = await read_envelope(visit)
    try:
        if not _is_version_1(visit.request.headers.get("a2a-version"), given.method):
            raise protocol_error("version_not_supported", "This server speaks A2A 1.0.")
        if given.method not in methods:
            raise _not_served(given.method)
        return await methods[given.method](Call(visit, access, given))
    except Exception as error:
        return refusal(report(error), given.id)


def _is_version_1(version: str | None, method: str) -> bool:
    if version:
        return version.partition(".")[0] == "1"
    return "/" not in method  # 0.3 has methods such as "message/send"


def _not_served(method: str) -> RequestError:
    if "PushNotificationConfig" in method:
        return send.no_push_notifications()
    if method == "GetExtendedAgentCard":
        return protocol_error("unsupported_operation", "There is no extended agent card.")
    return protocol_error("method_not_found", "There is no such method.")
