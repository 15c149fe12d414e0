"""The FastAPI app: the carrier's webhook, exports, and closing an account. The host is mounted at /ai."""

import asyncio
import csv
import hmac
import io
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from pydantic import BaseModel
from sqlalchemy import delete, select

from roundel import Event
from roundel.errors import RequestError, SessionDeletedError
from roundel.hosting import Caller
from roundel.middleware import BudgetError

from .desk import host, log, sign_in
from .tables import Export, Order, User, engine, sessions

CARRIER_SECRET = os.environ["CARRIER_SECRET"].encode()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with host.lifespan():
        exporter = asyncio.create_task(export_every_hour())
        yield
        exporter.cancel()
        await asyncio.wait([exporter])
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
app.mount("/ai", host)


async def signed_in(request: Request) -> Caller:
    caller = await sign_in(request)
    if caller is None:
        raise HTTPException(401, "Send your key as a bearer token.")
    return caller


async def from_carrier(request: Request, signature: Annotated[str, Header()]) -> None:
    expected = hmac.new(CARRIER_SECRET, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise HTTPException(401, "The signature is wrong.")


class Parcel(BaseModel):
    event_id: str
    order: int
    status: str


@app.post("/webhooks/carrier", status_code=204, dependencies=[Depends(from_carrier)])
async def parcel_moved(parcel: Parcel) -> None:
    """The agent tells the customer once, however often the carrier sends an event."""
    async with sessions.begin() as db:
        order = await db.get(Order, parcel.order)
        if order is None:
            raise HTTPException(404, "There is no such order.")
        order.status = parcel.status
        user = await db.get_one(User, order.user)
    thread = host.thread("support", f"order-{order.id}", owner=Caller(user.id, user.shop))
    try:
        event = Event("parcel_moved", {"order": order.id, "status": parcel.status})
        await thread.run(event, run_id=parcel.event_id, retry=True)
    except (BudgetError, SessionDeletedError) as error:  # after any other failure, the carrier delivers again
        log.warning("The customer was not told of order %d: %s", order.id, error)


async def export_every_hour() -> None:
    while True:
        try:
            async with sessions() as db:
                waiting = (await db.scalars(select(Export.id).filter_by(is_reported=False))).all()
            for export_id in waiting:
                await make_export(export_id)
        except Exception:
            log.exception("Some exports failed, and will be tried again.")
        await asyncio.sleep(3600)


async def make_export(export_id: int) -> None:
    """It is safe to do this again after a crash, since only a call's first result counts."""
    async with sessions() as db:
        export = await db.get_one(Export, export_id)
        orders = await db.execute(select(Order.id, Order.item, Order.dollars).filter_by(user=export.user))
        file = io.StringIO()
        csv.writer(file).writerows([orders.keys(), *orders])
        export.csv = file.getvalue()
        await db.commit()
        try:
            await host.runs.complete(export.later_id, {"url": f"/exports/{export.id}"})
        except RequestError as error:  # the thread was deleted, or has stopped waiting
            log.warning("Nobody waits for export %d: %s", export.id, error)
        export.is_reported = True
        await db.commit()


@app.get("/exports/{export_id}")
async def download(export_id: int, caller: Annotated[Caller, Depends(signed_in)]) -> Response:
    async with sessions() as db:
        text = await db.scalar(select(Export.csv).filter_by(id=export_id, user=caller.user))
    if text is None:
        raise HTTPException(404, "There is no such export.")
    return Response(text, media_type="text/csv")


@app.delete("/account", status_code=204)
async def close_account(caller: Annotated[Caller, Depends(signed_in)]) -> None:
    """Conversations go first, so that the user can still sign in and ask again if that fails."""
    await host.erase(caller)
    async with sessions.begin() as db:
        await db.execute(delete(Export).filter_by(user=caller.user))
        await db.execute(delete(Order).filter_by(user=caller.user))
        await db.execute(delete(User).filter_by(id=caller.user))
