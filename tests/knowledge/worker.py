"""A host that takes orders on stdin, one JSON line each. When it has been killed, another takes its place."""

import asyncio
import json
import os
import signal
import sys

from roundel.hosting import Caller, Host, SingleUser
from roundel.knowledge import Document, Knowledge, Memory  # noqa: F401 - imported once, before any fork
from tests.knowledge.support import Letters, sections


def die_after(store, count):
    """Be killed when this many more transactions have been committed."""
    transact = store.transact

    async def counted(operation, mode):
        nonlocal count
        value = await transact(operation, mode)
        count -= mode != "read"
        if not count:
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    store.transact = counted


async def obey(host, bases, verb, per, user, tenant, name=None, size=0, word=None, dies_after=None):
    knowledge = bases[per].of(Caller(user, tenant))
    if verb == "add":
        if dies_after:
            await knowledge.search("make the tables")
            die_after(host.store, dies_after)
        await knowledge.add(Document(name, sections(size, word)))
        vars(host.store).pop("transact", None)
    elif verb == "remove":
        await knowledge.remove(name)
    elif verb == "erase":
        await (host.erase(Caller(user, tenant)) if per == "user" else host.erase(tenant=tenant))
    elif verb == "search":
        return [(hit.document_id, hit.text.split()[0]) for hit in await knowledge.search(word, limit=100)]
    return {each.id: each.passages async for each in knowledge.list()}


async def serve():
    host = Host(auth=SingleUser(), store=sys.argv[1])
    bases = {per: host.knowledge("docs" + per, per=per, embedder=Letters()) for per in ("tenant", "user")}
    async with host.lifespan():
        while line := sys.stdin.readline():
            print(json.dumps(await obey(host, bases, **json.loads(line))), flush=True)


if __name__ == "__main__":
    while child := os.fork():
        if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
            sys.exit(os.WEXITSTATUS(status))
        print('"killed"', flush=True)
    asyncio.run(serve())
