"""The embedded model: a chat client that needs no server and no key."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.content.messages import Message
from roundel.content.usage import Usage
from roundel.errors import UsageError, needs_extra
from roundel.protocols.attachments import fit_attachments
from roundel.providers.base import digest
from roundel.providers.local_prompt import SAY, ActionReader, grammar, transcript, usable_tools
from roundel.tools.tool import tool_specs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Local(ChatClient):
    """A model that runs in this process. It is downloaded and loaded on first use, and answers one call at a time.

    Args:
        model: A name on the Hugging Face hub, or a folder with a model's safetensors, config and tokenizer.
        examples: Messages shown before each conversation. A small model calls tools only after seeing it done.
        tool_bias: Added to the log-odds of answering a user's message with a tool call and not with words.
        quantize: Such as "Q8_0". It saves memory, but on a CPU the prompt is read several times more slowly.
        max_tokens: The longest answer, for calls that set none.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        examples: Sequence[Message] = (),
        tool_bias: float = 0,
        quantize: str | None = None,
        max_tokens: int = 1024,
    ) -> None:
        with needs_extra("local"):
            from roundel.providers.local_engine import Engine
        self.model = os.fspath(model)
        self._examples = tuple(examples)
        self._tool_bias = tool_bias
        self._max_tokens = max_tokens
        self._engine = Engine(self.model, quantize)
        # A message's id is random, and says nothing to the model.
        examples_without_ids = [(each.role, each.content) for each in examples]
        variant = digest((examples_without_ids, tool_bias, quantize, max_tokens))
        self._info = ClientInfo("local", self.model, variant=variant)
        # Calls queue here and not in the engine, so one that is cancelled while it waits costs nothing.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="roundel-local")

    @property
    def info(self) -> ClientInfo:
        return self._info

    def load(self) -> None:
        """Download and load the model now, so that the first call need not. This blocks."""
        self._engine.load()

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        self._check(request)
        options = request.options
        if options.max_tokens is None:
            options = options.replace(max_tokens=self._max_tokens)
        messages = fit_attachments(request.messages, (), "local", emit)
        tools = await tool_specs(options.tools)
        usable = usable_tools(tools, options.tool_choice, request.messages)
        turns = transcript([*self._examples, *messages], options, tools)
        reply = ReplyBuilder(request, emit, "local", think_tags=True)
        biases = {}
        if usable and request.messages[-1].role == "user":  # after a tool's result the model should be free to answer
            biases[f" {SAY}"] = -self._tool_bias
        rules = grammar(options, usable, actions=bool(tools))
        read = ActionReader(reply).read if tools else reply.text
        ending = await self._in_worker(partial(self._engine.generate, turns, options, rules, biases), read)
        usage = Usage(ending.input_tokens, ending.output_tokens, provider="local", model=self.model)
        return reply.finish("length" if ending.truncated else "stop", usage=usage)

    def _check(self, request: Request) -> None:
        options = request.options
        if options.model not in (None, self.model):
            raise UsageError(f"This client runs {self.model}. Make another Local for {options.model}.")
        if all(message.role == "system" for message in request.messages):
            raise UsageError("The model needs a message to answer.")
        if options.provider_tools:
            raise UsageError("The embedded model has no tools of its own. Leave out provider_tools.")

    async def _in_worker(self, generate: Callable[..., Any], read: Callable[[str], None]) -> Any:
        """Generate on the worker thread, and read the pieces in the caller's task, where `emit` may raise."""
        loop = asyncio.get_running_loop()
        stop = threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def write(piece: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        work = loop.run_in_executor(self._worker, generate, write, stop)
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                read(piece)
            return work.result()
        finally:
            stop.set()
            work.cancel()

    async def aclose(self) -> None:
        """Free the model's memory, after the calls under way. A later call loads it again."""
        await asyncio.get_running_loop().run_in_executor(self._worker, self._engine.unload)
