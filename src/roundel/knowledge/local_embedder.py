"""The embedded embedder, which needs no server and no key."""

import asyncio
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from roundel._util import thread_pool
from roundel.errors import ProviderError, UsageError, needs_extra
from roundel.knowledge.blocks import Array
from roundel.knowledge.embedders import Embedder, Embeddings

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_CORES = os.cpu_count() or 1
# Apart, so that a query never waits behind somebody's documents.
_for_queries = thread_pool(min(_CORES, 4), "roundel-query")
_for_passages = thread_pool(max(_CORES // 2, 1), "roundel-embed")


class LocalEmbedder(Embedder):
    """A sentence-transformers model in ONNX form, with mean pooling. It is downloaded and loaded on first use.

    Args:
        model: A name on the Hugging Face hub, or a folder. It has `tokenizer.json` and `file`.
        file: Where the weights are in it.
        max_tokens: How much of a text is read.
        query_prefix: Put before each query, for a model that was trained so.
        passage_prefix: Put before each passage.
    """

    batch_size = 16

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        file: str = "onnx/model_quantized.onnx",
        max_tokens: int = 256,
        query_prefix: str = "",
        passage_prefix: str = "",
    ) -> None:
        self.model = os.fspath(model)
        details = [file, f"{max_tokens} tokens"]
        if passage_prefix:
            details.append(passage_prefix)
        # Without its owner or its folder, so that a downloaded copy counts as the same model.
        self.name = f"{Path(self.model).name} ({', '.join(details)})"
        self._file = file
        self._max_tokens = max_tokens
        self._query_prefix = query_prefix
        self._passage_prefix = passage_prefix
        self._lock = threading.Lock()
        self._loaded: tuple[Any, Any] | None = None

    def load(self) -> None:
        """Download and load the model now, so that the first call need not. This blocks."""
        with self._lock:
            if self._loaded is None:
                self._loaded = self._load()

    async def embed(self, texts: Sequence[str], *, is_query: bool) -> Embeddings:
        loop = asyncio.get_running_loop()
        if is_query:
            pool = _for_queries
            prefix = self._query_prefix
        else:
            pool = _for_passages
            prefix = self._passage_prefix
        # One at a time: padding is wasted work, and a quantized model's vectors would depend on the rest of a batch.
        work = [loop.run_in_executor(pool, self._embed, prefix + text) for text in texts]
        return Embeddings(await asyncio.gather(*work))

    def _embed(self, text: str) -> Array:
        self.load()
        assert self._loaded
        tokenizer, session = self._loaded
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        tokens = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})[0]
        pooled: Array = tokens[0].mean(axis=0)
        return pooled

    def _load(self) -> tuple[Any, Any]:
        with needs_extra("knowledge"):
            import onnxruntime  # type: ignore[import-untyped]
            from tokenizers import Tokenizer

        vocabulary = self._find("tokenizer.json")
        weights = self._find(self._file)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        onnxruntime.disable_telemetry_events()
        try:
            tokenizer = Tokenizer.from_file(vocabulary)
            session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # their errors share no base
            raise ProviderError(f"The model {self.model} could not be loaded: {error}") from error
        tokenizer.no_padding()
        tokenizer.enable_truncation(self._max_tokens)
        return tokenizer, session

    def _find(self, file: str) -> str:
        folder = Path(self.model).expanduser()
        if folder.is_dir() or folder.is_absolute() or self.model.startswith("."):
            if not (folder / file).is_file():
                raise UsageError(f"There is no file {folder / file}.")
            return str(folder / file)
        with needs_extra("knowledge"):
            from huggingface_hub import hf_hub_download

        with suppress(OSError, ValueError):  # a model that is already here needs no network
            return hf_hub_download(self.model, file, local_files_only=True)
        try:
            return hf_hub_download(self.model, file)  # with a progress bar
        except Exception as error:  # the hub's errors and its HTTP library's share no base
            reason = str(error).strip().partition("\n")[0]
            raise ProviderError(
                f"{file} of {self.model} could not be downloaded from Hugging Face: {reason}"
            ) from error


DEFAULT_EMBEDDER = LocalEmbedder()
