"""Names a request by everything that shapes its answer, or says why that cannot be done."""

import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec import json, structs

from roundel._util import new_id
from roundel.agents.adapter import AgentClient
from roundel.agents.agent import DelegatingAgent, LayeredAgent
from roundel.agents.chat_agent import ChatAgent
from roundel.chat.ambient import current_context, current_run
from roundel.chat.client import ChatClient, DelegatingChatClient, LayeredClient
from roundel.chat.exchange import Request
from roundel.chat.options import ChatOptions
from roundel.chat.output import output_format
from roundel.chat.responder import Responder
from roundel.content.messages import Message, Part, ToolCall, ToolResult
from roundel.content.pairing import unanswered
from roundel.errors import RoundelError
from roundel.middleware.base import ModelLayer, is_model
from roundel.tools.tool import tool_specs

_FORMAT = 1  # raise it when the key or the entry changes shape
# Their `respond` reads nothing but what `add_target` describes.
_TRANSPARENT = (ChatAgent, DelegatingAgent, DelegatingChatClient, AgentClient)


class UncacheableError(RoundelError):
    """The answer depends on something that a key cannot hold. With `is_permanent`, it always will for this target."""

    def __init__(self, reason: str, *, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent


class _Description:
    """All that a target, and the layers inside it, bring to an answer."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.offers_tools = False

    async def add_target(self, target: Responder) -> None:
        # Compared by method, because a subclass that overrides `respond` may read anything.
        respond = type(target).respond
        if isinstance(target, LayeredAgent | LayeredClient):
            await self.add_declared(target.layer.middleware)
        elif isinstance(target, AgentClient) and target.session is not None:
            raise UncacheableError("the client is bound to a session")
        elif isinstance(target, ChatClient) and not isinstance(target, AgentClient | DelegatingChatClient):
            await self._add_model(target)
        elif not any(respond is kind.respond for kind in _TRANSPARENT):
            await self.add_declared(target)
        if isinstance(target, DelegatingAgent | DelegatingChatClient):
            await self.add_target(target.inner)
        elif isinstance(target, AgentClient):
            await self.add_target(target.agent)
        elif isinstance(target, ChatAgent):
            await self.add_options(target.options)
            await self.add_target(target.client)

    async def _add_model(self, client: ChatClient) -> None:
        self.parts.append([_name(client), client.info])
        if hasattr(client, "cache_key"):
            await self.add_declared(client)
        elif client.info.model is None:  # it does not say which model it is, so it shares answers with no other object
            self.parts.append(vars(client).setdefault("_roundel_identity", new_id()))

    async def add_declared(self, owner: object) -> None:
        """Code that we cannot read says in `cache_key` what shapes its answers. `()` means nothing does."""
        declared = getattr(owner, "cache_key", None)
        if declared is None:
            raise UncacheableError(
                f"the key cannot see what {_name(owner)} adds to the answer. "
                "Move the Cache inside it, or give it a `cache_key` that covers all that it reads",
                is_permanent=True,
            )
        if declared == ():
            return
        self.parts.append(_name(owner))
        if type(declared) is not tuple:
            declared = (declared,)
        for each in declared:
            if isinstance(each, Responder):
                await self.add_target(each)
            else:
                self.parts.append([each])

    async def add_options(self, options: ChatOptions) -> None:
        if options.conversation_id:
            raise UncacheableError("the model's side holds the conversation")
        # A tool's code and closure matter only once it runs, and such a run is never stored.
        tools = await tool_specs(options.tools or ())
        self.offers_tools |= bool(tools)
        self.parts.append(options.replace(tools=tools, response_format=output_format(options.response_format)))


async def cache_key(target: Responder, request: Request) -> tuple[str, bool]:
    """The key of a request, and whether it offers tools. Raises `UncacheableError`."""
    if request.session is not None or request.resume:
        raise UncacheableError("the call belongs to a session")
    described = _Description()
    if not is_model(target):
        if unanswered(request.messages):
            raise UncacheableError("the agent has calls open")
        for layer in current_context().model_middleware:  # put there by outer layers, and yet to act
            middleware = layer.owner if type(layer) is ModelLayer else layer
            await described.add_declared(middleware)
    await described.add_target(target)
    await described.add_options(request.options)
    run = current_run()
    # The tenant too, because an isolation key of the operator's own might repeat across tenants.
    owner = run and (run.key.isolation, run.caller.tenant)
    prefix = key_prefix(run.key.isolation) if run else ""
    conversation = [_without_ids(request.background), _without_ids(request.messages)]
    try:
        # Not sorted: the order of a schema's fields is the order in which the model writes them.
        text = json.encode([_FORMAT, owner, described.parts, *conversation])
    except (TypeError, ValueError) as error:
        raise UncacheableError(f"part of the request is not JSON: {error}", is_permanent=True) from error
    return prefix + hashlib.sha256(text).hexdigest(), described.offers_tools


def key_prefix(isolation: str) -> str:
    """How every key under one isolation key begins, so that its answers can be erased."""
    return f"{hashlib.blake2s(isolation.encode(), digest_size=12).hexdigest()}:"


def _without_ids(messages: Sequence[Message]) -> list[Any]:
    """Messages without their random ids. Calls are numbered instead."""
    numbers: dict[str, str] = {}

    def renumbered(part: Part) -> Part:
        if type(part) is ToolCall:
            return structs.replace(part, id=numbers.setdefault(part.id, str(len(numbers))))
        if type(part) is ToolResult:
            return structs.replace(part, call_id=numbers.setdefault(part.call_id, str(len(numbers))))
        return part

    described = []
    for message in messages:
        content: object = message.content
        if not isinstance(content, str):
            content = [renumbered(part) for part in message.parts]
        described.append((message.role, message.author, message.cut_short, content))
    return described


def _name(owner: object) -> str:
    named: Any = owner if hasattr(owner, "__qualname__") else type(owner)
    return f"{named.__module__}.{named.__qualname__}"
