"""The routes that read, cancel and delete a response. None of them builds an agent or calls a model."""

import asyncio
import time

from starlette.responses import Response

from roundel._util import new_id
from roundel.errors import RequestError, SessionBusyError, SessionDeletedError
from roundel.hosting.endpoints.openai.chain import Address, Chain
from roundel.hosting.endpoints.openai.common import choose
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.hosting.runs import POLL_SECONDS
from roundel.protocols.openai.server import Json, unsupported
from roundel.protocols.openai.server_events import failed
from roundel.sessions.history import Ending
from roundel.sessions.session import Session

_WAIT_FOR_THREAD = 30.0
INTERRUPTED = Ending("failed", "interrupted", "The server stopped before the response ended.", 500)


async def read_response(visit: Visit) -> Response:
    if visit.request.query_params.get("stream", "false") != "false":
        raise unsupported("stream", "Read the response again until its status is not in_progress.")
    return json_response(await _read(visit, await _address(visit)))


async def cancel_response(visit: Visit) -> Response:
    """Asks the run to stop. The response may still be in progress when this answers."""
    address = await _address(visit)
    await visit.cancel_run(address.thread, address.run)
    return json_response(await _read(visit, address))


async def delete_response(visit: Visit) -> Response:
    """Only the holder of its thread's lease can write, so this waits a while for a later response that has it."""
    address = await _address(visit)
    response = await _read(visit, address)
    await visit.cancel_run(address.thread, address.run)
    deadline = time.monotonic() + _WAIT_FOR_THREAD
    while True:
        try:
            await _remove(visit, address.thread, response["id"])
            return json_response({"id": response["id"], "object": "response.deleted", "deleted": True})
        except SessionDeletedError:
            raise _not_found() from None
        except SessionBusyError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)


async def _remove(visit: Visit, thread: str, id: str) -> None:
    store = await visit.store()
    async with visit.open_run(store, thread, new_id()) as run:
        if Chain(run.session).remove(id):
            run.session.begin_run(store, run.lease, 0)
            await run.session.end_run(Ending("finished"))
        else:
            await store.delete_session(run.lease.key)


async def _address(visit: Visit) -> Address:
    id = visit.request.path_params["roundel_response"]
    visit.gate.limits.check_id("The response id", id)
    if (address := Address.parse(id)) is None:
        raise _not_found()
    await choose(visit, address.model)
    return address


async def _read(visit: Visit, address: Address) -> Json:
    stored = await (await visit.store()).get_session(visit.key(address.thread))
    chain = Chain(Session.from_records(stored.records if stored else {}))
    if stored is None or (record := chain.get(address.run)) is None:
        raise _not_found()
    died = record.last is None and not (stored.lease and stored.lease.run_id == address.run)
    return failed(chain.response(record), INTERRUPTED) if died else chain.response(record)


def _not_found() -> RequestError:
    return RequestError(404, "response_not_found", "There is no such response.")
