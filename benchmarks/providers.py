"""CPU per streamed token: each provider against its official SDK, reading the same bytes in one run.

The server is another process, so only the client's CPU is counted. Both sides iterate over the stream and join its
text; the SDKs use their cheapest form, `create(stream=True)`, which builds no final message. With `--pace` in
milliseconds each token arrives alone, and much of the cost is then the event loop's waking up.
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from common import argument_parser
from model_server import LAST_HTTP_CHUNK, STREAM_HEAD

GOAL = 5


def chat_events(words):
    def chunk(delta, finish_reason):
        return {
            "id": "chatcmpl-0123456789abcdefghijklmnopqrs",
            "object": "chat.completion.chunk",
            "created": 1760000000,
            "model": "gpt-4.1-mini-2025-04-14",
            "service_tier": "default",
            "system_fingerprint": "fp_0123456789",
            "choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}],
        }

    for word in words:
        yield chunk({"content": word}, None)
    yield chunk({}, "stop")


def responses_events(words):
    item = {"type": "message", "id": "msg_" + "0" * 48, "role": "assistant", "status": "in_progress", "content": []}
    yield {"type": "response.output_item.added", "sequence_number": 0, "output_index": 0, "item": item}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0, "logprobs": []}
    for number, word in enumerate(words, 1):
        yield {"type": "response.output_text.delta", "sequence_number": number, **place, "delta": word}
    item = item | {"content": [{"type": "output_text", "text": "".join(words), "annotations": []}]}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    yield {"type": "response.completed", "response": {"id": "resp_0", "status": "completed", "output": [item]}}


def messages_events(words):
    yield {"type": "message_start", "message": {"id": "msg_0", "type": "message", "role": "assistant", "content": []}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    for word in words:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": len(words)}}
    yield {"type": "message_stop"}


def http_chunk(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    frame = f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(frame), frame)


def serve(listener, words, pace):
    """Each event is an HTTP chunk of its own, as from a real server."""
    makers = {b"completions": chat_events, b"responses": responses_events, b"messages": messages_events}
    streams = {name: [*map(http_chunk, make(words)), LAST_HTTP_CHUNK] for name, make in makers.items()}

    async def connection(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while request_line := await reader.readline():
            headers = await reader.readuntil(b"\r\n\r\n")
            length = headers.lower().partition(b"content-length:")[2].split()[0]
            await reader.readexactly(int(length))
            path = request_line.split()[1]
            chunks = streams[path.rpartition(b"/")[2]]
            writer.write(STREAM_HEAD)
            if not pace:
                chunks = [b"".join(chunks)]
            for chunk in chunks:
                writer.write(chunk)
                await asyncio.sleep(pace / 1000)

    async def run():
        server = await asyncio.start_server(connection, sock=listener)
        await server.serve_forever()

    asyncio.run(run())


@contextmanager
def running_server(words: list[str], pace: float = 0) -> Iterator[str]:
    """A process that answers all three APIs with these words. Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener, words, pace), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def contestants(url):
    """For each provider, two functions that read an answer: with Roundel, and with the official SDK."""
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

    from roundel.providers import Anthropic, OpenAIChat, OpenAIResponses

    openai = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    anthropic = AsyncAnthropic(base_url=url, api_key="none")
    messages = [{"role": "user", "content": "Hello"}]

    async def chat():
        stream = await openai.chat.completions.create(model="m", messages=messages, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async def responses():
        stream = await openai.responses.create(model="m", input=messages, stream=True)
        return "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])

    async def claude():
        stream = await anthropic.messages.create(model="m", messages=messages, max_tokens=9000, stream=True)
        return "".join([event.delta.text async for event in stream if event.type == "content_block_delta"])

    def ours(kind):
        client = kind("m", base_url=f"{url}/v1", api_key="none")

        async def read():
            async with client.stream("Hello") as updates:
                return "".join([update.text async for update in updates])

        return read

    pairs = {OpenAIChat: chat, OpenAIResponses: responses, Anthropic: claude}
    return {kind.__name__: (ours(kind), sdk) for kind, sdk in pairs.items()}


async def microseconds_per_token(read, words):
    start = time.process_time()
    text = await read()
    spent = time.process_time() - start
    assert text == "".join(words)
    return spent / len(words) * 1e6


async def compare(url, words, rounds):
    print(f"{'CPU µs per token':<18}{'Roundel':>9}{'SDK':>9}{'ratio':>8}")
    ratios = []
    for name, (read_with_roundel, read_with_sdk) in contestants(url).items():
        our_costs = []
        sdk_costs = []
        for _ in range(rounds + 1):  # the sides take turns, so that both meet the same load
            our_costs.append(await microseconds_per_token(read_with_roundel, words))
            sdk_costs.append(await microseconds_per_token(read_with_sdk, words))
        ours = statistics.median(our_costs[1:])  # the first round warms up
        sdk = statistics.median(sdk_costs[1:])
        ratios.append(sdk / ours)
        print(f"{name:<18}{ours:>9.2f}{sdk:>9.2f}{sdk / ours:>7.1f}x")
    return min(ratios)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pace", type=float, default=0)
    options = parser.parse_args()
    words = [f" t{n}" for n in range(options.tokens)]
    with running_server(words, options.pace) as url:
        worst = asyncio.run(compare(url, words, options.rounds))
    if worst < GOAL:
        sys.exit(f"The goal is {GOAL}x for each provider.")


if __name__ == "__main__":
    main()
