"""The base of every client for a model on a server: it prepares the prompt, and recovers from refusals."""

import logging
import re
from abc import abstractmethod
from collections.abc import Awaitable, Container, Sequence
from functools import partial
from typing import Any, ClassVar

from msgspec import structs

from roundel.chat.builder import ReplyBuilder, parse_arguments
from roundel.chat.client import ChatClient
from roundel.chat.exchange import Request, Response
from roundel.chat.output import OutputFormat, output_format
from roundel.chat.stops import StoppingBuilder
from roundel.chat.updates import Emit, Notice, Update
from roundel.content.messages import Message, ProviderStep, Reasoning
from roundel.content.pairing import paired
from roundel.errors import AttachmentRefusedError, ProviderError, UsageError
from roundel.protocols.attachments import fit_attachments, has_media
from roundel.protocols.failures import NO_MEDIA, without_attachments
from roundel.protocols.fitting import after_refusal, fitted, say_once
from roundel.protocols.models import Model
from roundel.protocols.prompt import Prompt
from roundel.providers.bounded import BoundedTable
from roundel.tools.tool import tool_specs

log = logging.getLogger("roundel.providers")

# These would recur on every later turn, since their cause is in the stored history.
_STALE_RECORDS = re.compile(
    r"Invalid .signature. in .thinking|encrypted content .{0,200}could not be"
    r"|Container is expired|Item with id .{0,200}not found",
    re.IGNORECASE,
)
_learned: BoundedTable[tuple[str, str, str | None], Model] = BoundedTable()
"""What servers' refusals have taught, by endpoint, model and effort."""


class RemoteModel(ChatClient):
    """Fits each request to its model, and asks again without whatever optional part the server refuses.

    A subclass sets `model`, `_provider` and `_issuer`, and makes one call in `_call`.
    """

    model: str
    _provider: str
    _issuer: str
    _holds_conversations: ClassVar[bool] = False
    _schema_blocks_tools: ClassVar[bool] = True
    """Whether this API enforces an output schema on every model, even one that then cannot call a tool."""

    @property
    @abstractmethod
    def _media(self) -> Container[str]:
        """The attachments that this API takes."""

    @abstractmethod
    def _accepts(self, model: str) -> Model:
        """What this model accepts on this API, as far as is known before any refusal."""

    @abstractmethod
    def _call(self, prompt: Prompt, request: Request, reply: ReplyBuilder) -> Awaitable[Response[Any]]: ...

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        prompt = await self._prompt_for(request, emit)
        if prompt.tools and self._schema_blocks_tools and not prompt.accepts.reads_schema:
            output = output_format(prompt.options.response_format)
            if output:
                return await self._tools_then_output(prompt, output, request, emit)
        return await self._ask_until_accepted(prompt, request, emit)

    async def _prompt_for(self, request: Request, emit: Emit) -> Prompt:
        options = request.options
        if options.conversation_id and not self._holds_conversations:
            raise UsageError(f"{type(self).__name__} cannot continue a conversation_id. Use an agent with a Session.")
        messages = request.messages
        # An agent has paired its history already, and the calls of a held conversation are not here to pair with.
        if not request.parent and not options.conversation_id:
            messages = paired(messages)
        messages = fit_attachments(messages, self._media, self._provider, emit)
        tools = await tool_specs(options.tools) if options.tools else ()
        model = options.model or self.model
        accepts = _learned.get((self._issuer, model, options.reasoning_effort)) or self._accepts(model)
        return Prompt(model, messages, options, tools, self._issuer, accepts)

    async def _tools_then_output(
        self, prompt: Prompt, output: OutputFormat, request: Request, emit: Emit
    ) -> Response[Any]:
        """Let the model call tools with no schema on it. If it then answers in another form, hold it to the schema."""
        options = prompt.options
        held_to_schema = structs.replace(prompt, tools=(), options=options.replace(provider_tools=()))
        if options.tool_choice == "none":
            return await self._ask_until_accepted(held_to_schema, request, emit)
        instructions = f"{prompt.instructions(output)}\nFirst call any tools that you need."
        free = structs.replace(prompt, options=options.replace(instructions=instructions, response_format=None))
        # It may not be the answer, so it is not streamed.
        first = await self._ask_until_accepted(free, request, partial(_only_notices, emit))
        if first.finish_reason != "stop" or _looks_like(output, first.text):
            return first
        again = [*prompt.messages, *first.messages, Message("user", "Give that answer as JSON.")]
        second = await self._ask_until_accepted(structs.replace(held_to_schema, messages=again), request, emit)
        return second.replace(usages=[*first.usages, *second.usages])

    async def _ask_until_accepted(self, prompt: Prompt, request: Request, emit: Emit) -> Response[Any]:
        """Send the prompt. Each time that the server refuses an optional part of it, send it again without that."""
        known = prompt.accepts
        refusals = []
        while True:
            sent = fitted(prompt)
            if prompt.options.stop and not sent.options.stop:  # the model takes no stop sequences, so we apply them
                reply: ReplyBuilder = StoppingBuilder(request, emit, self._issuer, think_tags=True)
            else:
                reply = ReplyBuilder(request, emit, self._issuer, think_tags=True)
            try:
                response = await self._call(sent, request, reply)
                break
            except ProviderError as error:
                if isinstance(error, AttachmentRefusedError) and not any(map(has_media, prompt.messages)):
                    raise without_attachments(error) from None
                if reply.started:
                    raise
                lighter = _without_the_cause(error, prompt, sent, emit)
                if lighter is None:
                    raise
                prompt = lighter
                refusals.append(str(error))
        # Remember a refusal only now that the lighter prompt has worked: it might have had another cause.
        if prompt.accepts is not known:
            _learned.put((self._issuer, prompt.model, prompt.options.reasoning_effort), prompt.accepts)
            say_once(f"{prompt.model} is asked without what it refused from now on. {' '.join(refusals)}")
        if sent.options.tool_choice != prompt.options.tool_choice:
            _check_called(prompt, response)
        return response


def _only_notices(emit: Emit, update: Update) -> None:
    if type(update) is Notice:
        emit(update)


def _looks_like(output: OutputFormat, text: str) -> bool:
    answer = parse_arguments(text)
    return answer is not None and all(name in answer for name in (output.schema or {}).get("required", ()))


def _check_called(prompt: Prompt, response: Response[Any]) -> None:
    """Raise if the model ignored a `tool_choice` that could only be put to it in words."""
    choice = prompt.options.tool_choice
    called = any(choice in ("required", call.name) for call in response.tool_calls)
    if not called and response.finish_reason not in ("length", "refusal"):
        raise ProviderError(
            f"{prompt.model} did not make the call that tool_choice={choice!r} asks for, and cannot be forced to. "
            "Say in the instructions when to call the tool, or use output= to get structured data."
        )


def _without_the_cause(error: ProviderError, prompt: Prompt, sent: Prompt, emit: Emit) -> Prompt | None:
    """The prompt without what the server refused, or None if the error has another cause."""
    message = str(error)
    if type(error) is ProviderError and error.upstream_status in (400, 422):
        accepts = after_refusal(sent, message)
        if accepts not in (None, prompt.accepts):
            return structs.replace(prompt, accepts=accepts)
    lighter = _lighter_history(message, prompt.messages, emit)
    if lighter:
        log.warning("Asking again without the part of the history that was refused. %s", error)
        return structs.replace(prompt, messages=lighter)
    return None


def _lighter_history(error: str, messages: Sequence[Message], emit: Emit) -> Sequence[Message] | None:
    if NO_MEDIA.search(error) and any(map(has_media, messages)):
        return fit_attachments(messages, (), "", emit)
    if _STALE_RECORDS.search(error):
        lighter = [_without_records(message) for message in messages]
        if lighter != list(messages):
            return lighter
    return None


def _without_records(message: Message) -> Message:
    """The message without what only its provider can read: reasoning, and the steps of the provider's own tools."""
    kept = [part for part in message.parts if not isinstance(part, Reasoning | ProviderStep)]
    if len(kept) == len(message.parts):
        return message
    return structs.replace(message, content=kept, citations=())
