"""The embedder for any server that speaks OpenAI's embeddings API."""

from collections.abc import Sequence
from typing import Any, Unpack

from msgspec import Struct, json

from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Request, Response
from roundel.chat.tokens import text_tokens
from roundel.chat.updates import discard
from roundel.content.usage import Usage
from roundel.errors import ProviderError, UsageError
from roundel.knowledge.embedders import Embedder, Embeddings
from roundel.protocols.reader import Reader
from roundel.protocols.sse import Event
from roundel.providers.address import named_server
from roundel.providers.base import Connection, Settings


class _Item(Struct):
    embedding: list[float]
    index: int = 0  # some servers leave it out


class _Used(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Answer(Struct):
    data: list[_Item]
    model: str | None = None
    usage: _Used | None = None


class _AnswerReader(Reader):
    """Gives the `_Answer` as a response's value."""

    def _read(self, events: Sequence[Event]) -> None:
        raise ProviderError("The embeddings server did not answer with JSON.")

    def _read_whole(self, body: bytes) -> None:
        self._answer = json.decode(body, type=_Answer)
        self._end()

    def _response(self, reason: object) -> Response[Any]:
        return Response(value=self._answer)


class OpenAIEmbedder(Embedder):
    """OpenAI's embeddings, the named `provider`'s, or those of the compatible server at `base_url`.

    It takes the settings of `OpenAIChat`, and retries as that does. `dimensions` asks a model for shorter vectors.
    The prefixes are for a model that was trained with them.
    """

    def __init__(
        self,
        model: str,
        *,
        provider: str | None = None,
        dimensions: int | None = None,
        batch_size: int = 64,
        query_prefix: str = "",
        passage_prefix: str = "",
        **settings: Unpack[Settings],
    ) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise UsageError(f"batch_size must be a whole number above zero, not {batch_size!r}.")
        self._connection = Connection(type(self).__name__, model, named_server(provider), "embeddings", settings, {})
        self.address = self._connection.endpoint.host
        self.model = model
        self.name = model
        self._body: dict[str, Any] = {"model": model}
        if dimensions:
            self.name += f", {dimensions} dimensions"
            self._body["dimensions"] = dimensions
        if passage_prefix:
            self.name += f", {passage_prefix}"
        self._body |= settings.get("extra_body") or {}
        self.batch_size = batch_size
        self._query_prefix = query_prefix
        self._passage_prefix = passage_prefix

    async def embed(self, texts: Sequence[str], *, is_query: bool) -> Embeddings:
        connection = self._connection
        provider = connection.server.name
        prefix = self._query_prefix if is_query else self._passage_prefix
        body = {**self._body, "input": [prefix + text for text in texts]}
        reply = ReplyBuilder(Request([]), discard, provider)
        response = await connection.endpoint.stream(
            body, await connection.headers(), reply, lambda: _AnswerReader(reply, provider, self.model)
        )
        answer: _Answer = response.value
        reported = answer.usage and (answer.usage.prompt_tokens or answer.usage.total_tokens)
        tokens = reported or sum(map(text_tokens, texts))
        usage = Usage(tokens, provider=provider, model=answer.model or self.model, estimated=not reported)
        return Embeddings([item.embedding for item in sorted(answer.data, key=lambda item: item.index)], usage)

    async def aclose(self) -> None:
        await self._connection.endpoint.aclose()
