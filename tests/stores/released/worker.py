"""For the released code: holds a lease until it is sent a line, then tries every operation and prints how it ended."""

import asyncio
import sys

from roundel.agents.store import Lease, SessionKey

from roundel.errors import StoreError
from roundel.stores import store_from_url


async def main(url):
    store, key = store_from_url(url), SessionKey("acme", "support", "t")
    lease = Lease(key, "run", "token")
    await store.acquire(lease, 600)
    await store.save(lease, {"+/kept": b"1"})
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    operations = [
        store.save(lease, {"+/late": b"2"}),
        store.renew([lease], 600),
        store.request_cancel(key, "run"),
        store.acquire(Lease(key._replace(thread="new"), "run", "other"), 600),
        store.get_session(key),
        store.list_sessions("acme", "support"),
        store.delete_session(key),
        store.delete_all("acme"),
        store.delete_idle(0),
        store_from_url(url).open(),
    ]
    for operation in operations:
        try:
            print("gave", await operation)
        except StoreError as error:
            print("raised", repr(str(error)))


asyncio.run(main(sys.argv[1]))
