from decimal import Decimal

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from roundel import as_agent
from roundel.errors import ProviderAuthError, ProviderError, UsageError
from roundel.knowledge import Document, EmbedderChangedError, Embeddings, Knowledge, LocalEmbedder, OpenAIEmbedder
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.knowledge.support import ADA, Letters, found, sections
from tests.support.agui import new_host
from tests.support.serving import serve


@pytest.fixture
async def api():
    """Answers in reverse order, as the format allows. What is in `api.failures` comes first."""
    from openai.types import CreateEmbeddingResponse

    async def embeddings(request):
        body = await request.json()
        app.requests.append((request.headers["authorization"], body))
        if app.failures:
            return app.failures.pop()
        vectors = (await Letters().embed(body["input"], is_query=True)).vectors
        data = [{"object": "embedding", "index": i, "embedding": v.tolist()} for i, v in enumerate(vectors)]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], 1000 * len(data))
        answer = {"object": "list", "model": body["model"], "data": data[::-1], "usage": usage}
        return JSONResponse(CreateEmbeddingResponse.model_validate(answer).model_dump())

    app = Starlette(routes=[Route("/v1/embeddings", embeddings, methods=["POST"])])
    app.requests, app.failures = [], []
    async with serve(app) as url:
        app.embedder = OpenAIEmbedder("small", base_url=f"{url}/v1", api_key="the-key", batch_size=2, dimensions=64)
        yield app
        await app.embedder.aclose()


async def test_an_api_gets_batches_and_retries_and_its_cost_is_the_owners(api):
    host = new_host(prices={"small": {"input": 2, "output": 0}})
    articles = host.knowledge("articles", per="tenant", embedder=api.embedder)
    agent = as_agent(
        ScriptedClient(call("search_articles", query="parcelsss"), "Done."), name="desk", tools=[articles.as_tool()]
    )
    api.failures.append(JSONResponse({"error": {"message": "Slow down"}}, 429))
    async with host.lifespan():
        await articles.of(ADA).add(*[Document(word, word) for word in ("refunds", "parcels", "warranty")])
        reply = await host.thread(agent, "t", owner=ADA).run("Hi")
        rows = await host.usage.report(tenant="acme", by=["agent", "model"])
    assert '[{"number":1,"document":"parcels"' in reply.messages[1].tool_results[0].content
    assert [len(body["input"]) for _, body in api.requests] == [2, 2, 1, 1]
    assert api.requests[-1] == ("Bearer the-key", {"model": "small", "dimensions": 64, "input": ["parcelsss"]})
    spent = {row.agent: (row.calls, row.cost) for row in rows if row.model == "small"}
    assert spent == {"knowledge:articles": (2, Decimal("0.006")), "desk": (1, Decimal("0.002"))}


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (JSONResponse({"error": {"message": "Bad key the-key"}}, 401), ProviderAuthError, r"Bad key \*\*\*"),
        (JSONResponse({"error": {"message": "Overloaded"}}), ProviderError, "Overloaded"),
        (JSONResponse({"data": []}), ProviderError, "did not give 1 vectors"),
    ],
)
async def test_a_failure_leaves_the_old_document(api, answer, kind, words):
    knowledge = Knowledge(MemoryStore(), embedder=api.embedder)
    await knowledge.add(Document("doc", "old"))
    api.failures.append(answer)
    with pytest.raises(kind, match=words):
        await knowledge.add(Document("doc", "new"))
    assert [hit.text for hit in await knowledge.search("new")] == ["old"]


class Failing(Letters):
    async def embed(self, texts, *, is_query):
        return Embeddings([]) if len(self.seen) >= 200 else await super().embed(texts, is_query=is_query)


async def test_another_embedder_is_refused_until_all_is_embedded_again(host):
    documents = [Document("many", sections(300, "filler")), Document("doc", "Parcels arrive.", title="Shipping")]
    old = Knowledge(host.store, embedder=Letters("old"))
    await old.add(*documents)
    assert await found(old, "parcels", limit=1) == ["doc"]
    embedder = Letters("new", 32)
    new = Knowledge(host.store, embedder=embedder)
    for refused in (new.search("parcels"), new.add(Document("more", "More"))):
        with pytest.raises(EmbedderChangedError, match=r"stored with old, and the embedder is now new.*reembed"):
            await refused

    with pytest.raises(ProviderError):
        await Knowledge(host.store, embedder=Failing("new", 32)).reembed()
    for knowledge in (old, new):
        with pytest.raises(EmbedderChangedError):
            await knowledge.search("parcels")

    assert await new.reembed() == len(embedder.seen) == 101
    fresh = Knowledge(host.store, "fresh", embedder=embedder)
    await fresh.add(*documents)
    assert await new.search("parcels") == await fresh.search("parcels")
    assert await new.reembed() == 0


async def test_vectors_of_another_length_under_the_same_name_are_refused():
    store = MemoryStore()
    await Knowledge(store, embedder=Letters()).add(Document("a", "Text"))
    other = Knowledge(store, embedder=Letters(dimensions=8))
    for refused in (other.search("text"), other.add(Document("b", "Text"))):
        with pytest.raises(EmbedderChangedError, match="vectors of 64 numbers, and now gives 8"):
            await refused


async def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"no file .*tokenizer\.json"):
        await Knowledge(MemoryStore(), embedder=LocalEmbedder(tmp_path)).add(Document("a", "Text"))
