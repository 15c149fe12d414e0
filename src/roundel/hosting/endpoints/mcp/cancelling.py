"""Before 2026-07-28 a client cancels with a request of its own, which any worker may get.

It names the call only by its JSON-RPC id, which other clients use too. So each client is given a session id, of which
nothing is kept, and a run's id begins with a digest of both.
"""

import hashlib
from typing import Any

from msgspec import DecodeError, Struct, field, json
from starlette import types as asgi

from roundel._util import new_id
from roundel.content.caller import names_of
from roundel.runtime.access import Access
from roundel.runtime.listings import run_summary
from roundel.sessions.rows import Filter

SESSION_HEADER = "mcp-session-id"


class _Params(Struct):
    request_id: Any = field(default=None, name="requestId")


class Envelope(Struct):
    """The fields of a JSON-RPC message that cancelling needs."""

    method: str = ""
    id: Any = None
    params: _Params | None = None


_decoder = json.Decoder(Envelope)


def read_envelope(body: bytes) -> Envelope:
    """An invalid message gives an empty envelope. The SDK will tell the client what is wrong with it."""
    try:
        return _decoder.decode(body)
    except DecodeError:
        return Envelope()


def run_prefix(session_id: str, request_id: object) -> str:
    return hashlib.blake2s(json.encode([session_id, request_id]), digest_size=12).hexdigest()


def with_session_id(send: asgi.Send) -> asgi.Send:
    async def send_with_id(message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (SESSION_HEADER.encode(), new_id().encode())]}
        await send(message)

    return send_with_id


async def cancel_call(access: Access, prefix: str) -> None:
    """Stop the caller's run whose id has this prefix, if there is one."""
    tenant, user = names_of(access.caller)
    where = Filter(tenant=tenant, user=user, agent=access.choice.identity, status="running")
    store = await access.store()
    running = await store.find_runs(where, limit=access.runtime.limits.runs_per_caller)
    for each in running.runs:
        run = run_summary(each)
        if run.id.startswith(prefix):
            await access.cancel(run.thread, run.id)
