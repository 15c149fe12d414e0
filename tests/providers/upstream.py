"""A scripted model server for all three APIs. It holds every request that it gets to the official SDK's types."""

import asyncio
import json
import re
import typing
from collections.abc import Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache

import typing_extensions
from aiohttp import web

from roundel import ChatOptions
from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Request
from roundel.protocols.anthropic.reader import MessagesReader
from roundel.protocols.openai.chat_reader import ChatReader
from roundel.protocols.openai.responses_reader import ResponsesReader
from roundel.protocols.prompt import Prompt
from roundel.providers import Anthropic, OpenAIChat, OpenAIResponses
from tests.support.models import OPENAI

KEY = "sk-secret-0123456789"


def sse(*events, named=False):
    def frame(event):
        name = f"event: {event['type']}\n" if named else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()

    return b"".join(event if isinstance(event, bytes) else frame(event) for event in events)


def chunk(finish=None, **delta):
    return {"id": "reply", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


class Chat:
    client, reader, model = OpenAIChat, ChatReader, "some-model"
    overflow = "Your input exceeds the context window."
    credential = ("authorization", f"Bearer {KEY}")
    error = sse({"error": {"message": "The GPU melted.", "type": "server_error"}})

    @staticmethod
    def events(text="", calls=(), thought=None, ending="stop", id="reply"):
        yield chunk(role="assistant", content="")
        yield from (chunk(reasoning_content=half) for half in halves(thought or "") if half)
        yield from (chunk(content=half) for half in (halves(text) if isinstance(text, str) else text) if half)
        for index, (call_id, name, arguments) in enumerate(calls):
            yield chunk(tool_calls=[{"index": index, "id": call_id, "type": "function", "function": {"name": name}}])
            yield from (chunk(tool_calls=[{"index": index, "function": {"arguments": h}}]) for h in halves(arguments))
        yield chunk({"refusal": "content_filter"}.get(ending, ending))
        details = {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 2}}
        yield {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, **details}}
        yield b"data: [DONE]\n\n"

    @classmethod
    def says(cls, *given, **named):
        return sse(*cls.events(*given, **named), named=cls is not Chat)

    @classmethod
    def begun(cls):
        """A stream up to its first word."""
        whole = cls.says("Hello there.")
        return whole[: whole.index(b"\n\n", whole.index(b"Hello ")) + 2]

    @staticmethod
    def fails(message, status):
        return Reply({"error": {"message": message}}, status)

    @classmethod
    def connect(cls, url, model, settings):
        return cls.client(model or cls.model, **{"base_url": url, "api_key": KEY} | settings)

    @staticmethod
    def fault_in(request, body):
        """Why the API would refuse this request, or None."""
        return fault(body, request_type(request.path, "anthropic-beta" in request.headers))

    @classmethod
    def read(cls, *chunks):
        """The response that these bytes give, with no server."""
        return cls.read_all(chunks)

    @classmethod
    def write(cls, messages):
        """The request that sends back what `read` gave."""
        prompt = Prompt(cls.model, messages, ChatOptions(), (), "issuer")
        return cls.client(cls.model, base_url="http://127.0.0.1")._body(prompt, Request(messages))

    @classmethod
    def read_all(cls, chunks):
        reader = cls.reader(ReplyBuilder(Request([]), lambda update: None, "issuer"), "provider", "model")
        for each in chunks:
            if not reader.ended:
                reader.feed(each)
        return reader.finish()


class Responses(Chat):
    client, reader, model = OpenAIResponses, ResponsesReader, OPENAI
    error = sse(
        {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "The GPU melted."}}}
    )

    @staticmethod
    def events(text="", calls=(), thought=None, ending="stop", id="reply"):
        items = []
        if thought is not None:
            summary = [{"type": "summary_text", "text": thought}] if thought else []
            item = {"type": "reasoning", "id": f"rs_{id}", "summary": summary, "encrypted_content": f"sealed {thought}"}
            items.append(
                (item, {"summary": [], "encrypted_content": "partial"}, "reasoning_summary_text", halves(thought))
            )
        if text:
            content = [{"type": "output_text", "text": "".join(text), "annotations": []}]
            item = {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": content}
            items.append((item, {"content": []}, "output_text", halves(text) if isinstance(text, str) else text))
        for call_id, name, arguments in calls:
            item = {"type": "function_call", "id": f"fc_{len(items)}", "call_id": call_id, "name": name}
            items.append(
                (item | {"arguments": arguments}, {"arguments": ""}, "function_call_arguments", halves(arguments))
            )
        yield {"type": "response.created", "response": {"id": id, "status": "in_progress", "output": []}}
        for index, (item, at_first, kind, deltas) in enumerate(items):
            yield {"type": "response.output_item.added", "output_index": index, "item": item | at_first}
            place = {"output_index": index, "item_id": item["id"]}
            yield from ({"type": f"response.{kind}.delta", **place, "delta": delta} for delta in deltas)
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        details = {"input_tokens_details": {"cached_tokens": 4}, "output_tokens_details": {"reasoning_tokens": 2}}
        status = "completed" if ending == "stop" else "incomplete"
        response = {"id": id, "status": status, "output": [item for item, *_ in items]}
        response["usage"] = {"input_tokens": 10, "output_tokens": 5, **details}
        if ending != "stop":
            response["incomplete_details"] = {"reason": "max_output_tokens" if ending == "length" else "content_filter"}
        yield {"type": f"response.{status}", "response": response}


class Messages(Chat):
    client, reader, model = Anthropic, MessagesReader, "claude-sonnet-5"
    overflow = "prompt is too long: 9 tokens > 8"
    credential = ("x-api-key", KEY)
    error = sse({"type": "error", "error": {"type": "overloaded_error", "message": "The GPU melted."}}, named=True)

    @staticmethod
    def events(text="", calls=(), thought=None, ending="stop", id="reply", blocks=()):
        blocks = list(blocks)
        if thought is not None:
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(thought)]
            deltas.append({"type": "signature_delta", "signature": f"sealed {thought}"})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if text:
            deltas = [
                {"type": "text_delta", "text": half} for half in (halves(text) if isinstance(text, str) else text)
            ]
            blocks.append(({"type": "text", "text": ""}, deltas))
        for call_id, name, arguments in calls:
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
            blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
        usage = {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 1}
        yield {"type": "message_start", "message": {"id": id, "role": "assistant", "content": [], "usage": usage}}
        yield {"type": "ping"}
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        reason = {"stop": "end_turn", "length": "max_tokens"}.get(ending, ending)
        usage = {"output_tokens": 5, "output_tokens_details": {"thinking_tokens": 2}}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


@dataclass
class Reply:
    """A response that is not a whole 200 stream. `then` is "end", "break" or "hang". `pause` follows each event."""

    body: bytes | dict = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    then: str = "end"
    pause: float = 0


class Upstream:
    """Answers each request with the next reply. `bodies` and `requests` are what it was sent."""

    def __init__(self, replies, answer=None):
        self.next_reply = answer or (lambda request, body: self.replies.pop(0))
        self.replies, self.bodies, self.requests = list(replies), [], []
        self.hung_up = asyncio.Event()
        self.fault_in = Chat.fault_in

    def client(self, api, model=None, **settings):
        self.fault_in = api.fault_in
        return api.connect(self.url, model, {"max_retries": 0} | settings)

    async def answer(self, request):
        self.requests.append(request)
        self.bodies.append(await request.json())
        reply = self.next_reply(request, self.bodies[-1])
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        if not isinstance(reply.body, bytes):
            return web.json_response(reply.body, status=reply.status, headers=reply.headers)
        response = web.StreamResponse(
            status=reply.status, headers={"content-type": "text/event-stream"} | reply.headers
        )
        self.response = response
        await response.prepare(request)
        for piece in re.split(rb"(?<=\n\n)", reply.body) if reply.pause else [reply.body]:
            await response.write(piece)
            if reply.pause:
                await asyncio.sleep(reply.pause)
        if reply.then == "break":
            request.transport.close()
        if reply.then == "hang":
            try:
                await asyncio.Event().wait()
            finally:
                self.hung_up.set()
        return response


async def grant_token(request):
    """An OAuth token endpoint, for a client that trades its credentials first."""
    return web.json_response({"access_token": "granted", "expires_in": 3600})


@asynccontextmanager
async def upstream(*replies, answer=None, official=True, tls=None):
    """Yields an `Upstream`. Pass `official=False` where requests rightly have fields of another dialect.

    `answer(request, body)` stands in for a list of replies.
    """
    server = Upstream(replies, answer)
    app = web.Application()
    app.router.add_post("/token", grant_token)
    app.router.add_post("/{path:.*}", server.answer)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        await runner.cleanup()
    for request, body in zip(server.requests, server.bodies, strict=True) if official else ():
        assert server.fault_in(request, body) is None


async def body_for(api, messages="Hi", *, model=None, official=True, settings=None, **options):
    """What a client sends for these messages and options."""
    async with upstream(api.says("Hello."), official=official) as server:
        await server.client(api, model, **settings or {}).complete(messages, options=ChatOptions(**options))
    return server.bodies[0]


def request_type(path, beta=False):
    if beta:
        from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as kind
    elif path.endswith("/messages"):
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as kind
    elif path.endswith("/responses"):
        from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as kind
    else:
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as kind
    return kind


@cache
def _fields(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return hints, {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}


def fault(value, kind, path="body"):
    """Where a value departs from an SDK's type, or None. Pydantic would skip `Iterable` fields and unknown keys."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.Annotated):
        return fault(value, inner[0], path)
    if origin is typing.Union or origin is type(int | str):
        faults = [fault(value, each, path) for each in inner]
        return max(faults, key=lambda found: len(found.partition(" ")[0])) if all(faults) else None
    if origin is typing.Literal:
        return None if value in inner else f"{path} is {value!r}, not one of {inner}"
    if typing_extensions.is_typeddict(kind) and isinstance(value, dict):
        hints, required = _fields(kind)
        if odd := (required - value.keys()) | (value.keys() - hints.keys()):
            return f"{path} lacks or must not have {odd}"
        return next(filter(None, (fault(value[name], hints[name], f"{path}.{name}") for name in value)), None)
    if origin is dict:
        return None if isinstance(value, dict) else f"{path} is not an object"
    if origin and issubclass(origin, Iterable) and isinstance(value, list):
        return next(filter(None, (fault(each, inner[0], f"{path}[{i}]") for i, each in enumerate(value))), None)
    fits = kind is object or type(value) is kind or (kind is float and type(value) is int)
    return None if fits else f"{path} is not {kind}"
