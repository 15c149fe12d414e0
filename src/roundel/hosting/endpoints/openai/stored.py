"""The routes that read, cancel and delete a response. None of them builds an agent or calls a model."""

from starlette.responses import Response

from roundel._util import new_id
from roundel.agents.history import Ending
from roundel.agents.session import Session
from roundel.errors import RequestError, SessionDeletedError
from roundel.hosting.endpoints.openai.chain import Address, Chain
from roundel.hosting.endpoints.openai.common import choose, json_response
from roundel.hosting.gate import Visit
from roundel.wire.openai_server import Json, unsupported
from roundel.wire.openai_server_events import failed

INTERRUPTED = Ending("failed", "interrupted", "The server stopped before the response ended.", 500)


async def read_response(visit: Visit) -> Response:
    if visit.request.query_params.get("stream", "false") != "false":
        raise unsupported("stream", "Read the response again until its status is not in_progress.")
    return json_response(await _read(visit, await _address(visit)))


async def cancel_response(visit: Visit) -> Response:
    """Asks the run to stop. The response may still be in progress when this answers."""
    address = await _address(visit)
    await _cancel(visit, address)
    return json_response(await _read(visit, address))


async def delete_response(visit: Visit) -> Response:
    address = await _address(visit)
    response = await _read(visit, address)
    await _cancel(visit, address)
    store = await visit.store()
    try:
        async with visit.open_run(store, address.thread, new_id()) as run:
            if Chain(run.session).remove(response["id"]):
                run.session.begin_run(store, run.lease, 0)
                await run.session.end_run(Ending("finished"))
            else:
                await store.delete_session(run.lease.key)
    except SessionDeletedError:
        raise _not_found() from None
    return json_response({"id": response["id"], "object": "response.deleted", "deleted": True})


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


async def _cancel(visit: Visit, address: Address) -> None:
    lease = await (await visit.store()).request_cancel(visit.key(address.thread), address.run)
    if lease and (run := visit.gate.runner.live.get(lease.token)):
        run.cancel()


def _not_found() -> RequestError:
    return RequestError(404, "response_not_found", "There is no such response.")
