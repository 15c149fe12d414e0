import asyncio

import pytest

from roundel.errors import UsageError
from roundel.knowledge import Document, Knowledge
from tests.knowledge.support import ADA, ALAN, Letters, found, sections
from tests.support.agui import new_host
from tests.support.postgres import PGVECTOR, running_postgres

pytestmark = pytest.mark.xdist_group("postgres")


@pytest.fixture(scope="module")
def server():
    if not (PGVECTOR / "postgres").exists():
        pytest.skip(f"PostgreSQL with pgvector is not in {PGVECTOR}")
    with running_postgres(PGVECTOR.joinpath, fsync="off") as server:
        yield server


async def test_an_indexed_corpus_is_searched_filtered_changed_and_erased_like_any_other(server):
    url = server.new_database()
    host = new_host(store=url)
    notes = host.knowledge("notes", per="user", embedder=Letters())
    ada = notes.of(ADA)

    def tables():
        return server.sql("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'roundel_vectors%'", url)

    async with host.lifespan():
        await notes.of(ALAN).add(Document("his", "Valve XK-4471-B"))
        await ada.add(Document("many", sections(2100, "refund")), Document("rare", "Tap XK-4471-B", metadata={"a": 1}))
        before = await ada.search("refund number 1234", limit=1)
        await asyncio.gather(ada.build_index(), ada.add(Document("meanwhile", "Parcels arrive")))
        assert tables() == "1"
        assert [hit.text for hit in await ada.search("refund number 1234", limit=1)] == [before[0].text]
        assert await found(ada, "refund for xk4471b", limit=1) == ["rare"]
        assert await found(ada, "refund number", where={"a": 1}) == ["rare"]
        assert await found(ada, "parcels", limit=1) == ["meanwhile"]

        await ada.add(Document("rare", "Warranty"))
        await ada.remove("meanwhile")
        await ada.build_index()
        assert await found(ada, "warranty", limit=1) == ["rare"]
        assert {hit.document_id for hit in await ada.search("parcels XK-4471-B", limit=100)} <= {"many", "rare"}
        await host.erase(ADA)
        assert (await found(ada, "refund"), tables()) == ([], "0")
        assert await found(notes.of(ALAN), "valve") == ["his"]


async def test_a_change_of_embedder_drops_the_index(server):
    url = server.new_database()
    async with Knowledge(url, embedder=Letters()) as old, Knowledge(url, embedder=Letters("new", 8)) as new:
        await old.add(Document("doc", "Parcels"))
        await old.build_index()
        await new.reembed()
        await new.add(Document("more", "Refunds"))
        assert await found(new, "refunds", limit=1) == ["more"]


async def test_a_server_without_pgvector_is_named(postgres, postgres_url):
    async with Knowledge(postgres_url, embedder=Letters()) as knowledge:
        await knowledge.add(Document("doc", "Parcels"))
        if postgres.sql("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
            pytest.skip("this server has pgvector")
        with pytest.raises(UsageError, match="does not have pgvector"):
            await knowledge.build_index()
