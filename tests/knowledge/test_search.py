import asyncio
import sqlite3

import pytest

from roundel.errors import StoreError, UsageError
from roundel.hosting import Caller
from roundel.knowledge import Document, Knowledge, blocks
from roundel.knowledge.writes import ErasedError
from roundel.stores import MemoryStore
from tests.knowledge.support import ADA, ALAN, BOB, Letters, found, listed, sections
from tests.support.agui import new_host

TEXTS = {
    "returns": "You can send an item back within 30 days and get your money refunded.",
    "shipping": "Parcels leave our depot on weekdays and arrive in two days.",
    "b": "Valve XK-4471-B fits the kitchen tap.",
    "c": "Valve XK-4471-C is a valve for every valve job. Ask about this valve.",
    "error": "E1042 means that the filter is blocked.",
    "german": "Rücksendungen an die Straße am Café sind kostenlos.",
    "japanese": "商品の返品は三十日以内に受け付けます。",
    "chinese": "我们的仓库在上海，工作日发货。",
    "thai": "สามารถคืนสินค้าได้ภายในสามสิบวัน",
    "korean": "배송비는 무료입니다.",
    "hindi": "किताबें वापस नहीं ली जातीं।",
    "russian": "Гарантия действует два года.",
    "arabic": "الشَّحن مجاني",
}


@pytest.fixture(scope="module")
def shop():
    """On the embedded model."""
    knowledge = Knowledge(MemoryStore())
    asyncio.run(knowledge.add(*[Document(id, text) for id, text in TEXTS.items()]))
    return knowledge


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("What is your return policy?", "returns"),
        ("how long does delivery take", "shipping"),
        ("valve job xk-4471-b", "b"),
        ("XK4471B", "b"),
        ("my parcel from the depot says e1042", "error"),
        ("STRASSE cafe", "german"),
        ("返品できますか", "japanese"),
        ("仓库", "chinese"),
        ("คืนสินค้า", "thai"),
        ("배송비", "korean"),
        ("वापस", "hindi"),
        ("ГАРАНТИЯ", "russian"),
        ("الشحن", "arabic"),
    ],
)
async def test_meanings_codes_and_other_scripts_are_found(shop, query, wanted):
    assert await found(shop, query, limit=1) == [wanted]


async def test_no_query_is_syntax(host):
    articles = host.knowledge("articles", per="all", embedder=None).of(ADA)
    await articles.add(Document("a", "Refunds"), Document("b", "Parcels"))
    for query in ['"refund', "refund* NOT (", "refund'; -- %", "!refund & |", "refund\0\ud800", "refund " * 100_000]:
        assert await found(articles, query) == ["a"]
    assert await found(articles, " ?! ") == await found(articles, "") == []


async def test_each_kind_of_owner_has_only_its_own(host):
    bases = {per: host.knowledge(per, per=per, embedder=Letters()) for per in ("tenant", "user", "all")}
    for base in bases.values():
        await base.of(ADA).add(Document("doc", "a secret"))
    callers = [ADA, ALAN, BOB, Caller("ada", "globex"), Caller("ada")]
    sees = {per: [bool(await base.of(each).search("secret")) for each in callers] for per, base in bases.items()}
    assert sees == {"tenant": [1, 1, 0, 0, 0], "user": [1, 0, 0, 0, 0], "all": [1] * 5}
    assert await bases["tenant"].of(BOB).remove("doc") == 0


async def test_another_tenants_documents_change_no_score(host):
    articles = host.knowledge("articles", per="tenant", embedder=Letters())
    await articles.of(ADA).add(*[Document(id, text) for id, text in TEXTS.items()])
    before = await articles.of(ADA).search("valve days")
    await articles.of(BOB).add(Document("flood", sections(300, "valve")))
    assert await articles.of(ADA).search("valve days") == before


async def test_a_filter_applies_before_the_limit(host):
    articles = host.knowledge("articles", per="all", embedder=Letters()).of(ADA)
    await articles.add(
        Document("many", sections(300, "refund"), metadata={"language": "en", "year": 2026}),
        Document("one", "Rückgabe", metadata={"language": "de", "year": 2026.0, "for": ["staff", "buyers"]}),
    )
    assert await found(articles, "refund", limit=1, where={"language": "de"}) == ["one"]
    assert await found(articles, "refund", where={"year": [2025, 2026], "for": "staff"}) == ["one"]
    assert await found(articles, "refund", where={"year": "2026"}) == []
    assert await found(articles, "refund", where={"language": []}) == []


async def test_a_reranker_has_the_last_word():
    knowledge = Knowledge(MemoryStore(), embedder=None, reranker=lambda query, texts: [len(text) for text in texts])
    await knowledge.add(Document("short", "refund"), Document("long", "Much later, perhaps, there is a refund."))
    assert await found(knowledge, "refund", limit=1) == ["long"]


async def test_adding_again_embeds_only_what_changed_and_leaves_nothing_of_the_old(host, stored):
    embedder = Letters()
    articles = host.knowledge("articles", per="all", embedder=embedder).of(ADA)
    text = sections(450, "same")
    await articles.add(Document("doc", f"{text}\n# End\n\nobsolete"))
    embedder.seen.clear()
    assert (await articles.add(Document("doc", f"{text}\n# End\n\nobsolete"))).unchanged == ["doc"]
    await articles.add(Document("doc", f"{text}\n# End\n\ncurrent", metadata={"v": 2}))
    assert embedder.seen == ["Part 0\nEnd\ncurrent"]
    assert [(each.id, each.passages) for each in await listed(articles)] == [("doc", 451)]
    assert "current" in stored() and "obsolete" not in stored()
    assert await articles.remove("doc", "unknown") == 1
    assert "current" not in stored()


async def test_a_search_during_replacements_finds_one_whole_version(host, url):
    articles = host.knowledge("articles", per="all", embedder=None).of(ADA)
    await articles.add(Document("doc", sections(30, "word v0")))

    async def replace(versions):
        async with Knowledge(url, "articles", embedder=None) as other:
            for version in versions:
                await other.add(Document("doc", sections(30, f"word v{version}")))

    writers = asyncio.gather(replace(range(1, 8)), replace(range(8, 15)))
    while not writers.done():
        hits = await articles.search("word", limit=100)
        assert (len(hits), len({hit.text.split()[1] for hit in hits})) == (30, 1)
    await writers


class Pausing(Letters):
    """Waits in its second batch."""

    batch_size = 200

    def __init__(self):
        super().__init__()
        self.reached, self.go_on = asyncio.Event(), asyncio.Event()

    async def embed(self, texts, *, is_query):
        if len(self.seen) >= 200 and not is_query:
            self.reached.set()
            await self.go_on.wait()
        return await super().embed(texts, is_query=is_query)


@pytest.mark.parametrize("end", ["cancel", "remove", "erase"])
async def test_an_add_that_is_overtaken_leaves_nothing(host, stored, end):
    embedder = Pausing()
    notes = host.knowledge("notes", per="user", embedder=embedder).of(ADA)
    async with host.lifespan():
        adding = asyncio.create_task(notes.add(Document("doc", sections(250, "private"))))
        await embedder.reached.wait()
        assert await found(notes, "private") == []
        if end == "cancel":
            adding.cancel()
        else:
            await (notes.remove("doc") if end == "remove" else host.erase(ADA))
        embedder.go_on.set()
        [outcome] = await asyncio.gather(adding, return_exceptions=True)
        assert isinstance(outcome, ErasedError) == (end == "erase")
        assert await listed(notes) == []
        assert "private" not in stored()


async def test_erasing_a_user_leaves_their_tenants_documents_and_nothing_that_names_them(host, stored):
    notes, articles = (host.knowledge(per, per=per, embedder=None) for per in ("user", "tenant"))
    zelda = Caller("zelda", "acme")
    async with host.lifespan():
        await notes.of(zelda).add(Document("diary", sections(450, "private")))
        await notes.of(ALAN).add(Document("diary", "his"))
        await articles.of(zelda).add(Document("returns", "shared"))
        await host.erase(zelda)
        assert await found(notes.of(zelda), "private") == []
        assert "private" not in stored() and "zelda" not in stored()
        assert await found(notes.of(ALAN), "his") + await found(articles.of(ALAN), "shared") == ["diary", "returns"]
        await notes.of(zelda).add(Document("diary", "anew"))
        assert await found(notes.of(zelda), "anew") == ["diary"]


async def test_the_cache_stays_within_its_bound_and_a_corpus_beyond_it_gives_the_same_hits(monkeypatch):
    articles = new_host().knowledge("articles", per="tenant", embedder=Letters())
    await articles.of(ADA).add(Document("large", sections(2200, "word")))
    wanted = await articles.of(ADA).search("word number 2100")
    monkeypatch.setattr(blocks.cache, "most_bytes", 700_000)
    for tenant in range(30):
        await articles.of(Caller("u", str(tenant))).add(Document("doc", sections(100, "word")))
        assert await found(articles.of(Caller("u", str(tenant))), "word", limit=1) == ["doc"]
        assert blocks.cache.bytes <= 700_000
    assert await articles.of(ADA).search("word number 2100") == wanted
    assert blocks.cache.bytes <= 700_000


async def test_tables_are_made_on_first_use_and_newer_ones_are_refused(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    host = new_host(store=url)
    articles = host.knowledge("articles", per="all", embedder=None)
    async with host.lifespan():
        await host.erase(ADA)
        database = sqlite3.connect(tmp_path / "store.db", isolation_level=None)
        assert not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'roundel_corpora'").fetchall()
        await articles.of(ADA).search("word")
    database.execute("UPDATE roundel_knowledge_schema SET version = 99")
    database.close()
    async with Knowledge(url, embedder=None) as knowledge:
        with pytest.raises(StoreError, match="version 99"):
            await knowledge.search("word")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda k: k.add("https://example.com/a.pdf"), "never fetches a URL"),
        (lambda k: k.add([Document("a", "x")]), "argument of its own"),
        (lambda k: k.add(Document("a", "x"), Document("a", "y")), "Two of the documents"),
        (lambda k: k.add(Document(7, "x")), "id is one line"),
        (lambda k: k.add(Document("a", None)), "str or bytes"),
        (lambda k: k.add(Document("a", "x", metadata={"a": {"b": 1}})), "'a' does not"),
        (lambda k: k.search("x", limit=0), "from 1 to 100"),
        (lambda k: k.search("x", where="language = 'de'"), "where is a dict"),
        (lambda k: k.remove(["a"]), "argument of its own"),
        (lambda k: k.build_index(), "needs PostgreSQL"),
    ],
)
async def test_a_mistake_is_named(mistake, words):
    with pytest.raises(UsageError, match=words):
        await mistake(Knowledge(MemoryStore(), embedder=None))


@pytest.mark.parametrize(
    ("name", "words"),
    [("2027-prices", "cannot begin with a digit"), ("my articles", "letters, digits"), ("a" * 49, "up to 48")],
)
def test_a_bad_name_is_refused_with_its_cause(name, words):
    with pytest.raises(UsageError, match=words):
        Knowledge(MemoryStore(), name=name, embedder=None)
