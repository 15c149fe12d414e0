"""What the tests of guards share."""

import asyncio
import json

from roundel import ChatClient, ClientInfo, Reasoning, ReplyBuilder, ToolCall, Usage


def cut(text, chance):
    """The text in pieces of random sizes."""
    pieces = []
    while text:
        size = chance.choice([1, 1, 2, 3, 5, 8, 40])
        pieces.append(text[:size])
        text = text[size:]
    return pieces


class Chunked(ChatClient):
    """Streams the pieces that `script` gives for a request, exactly as they are cut. A call comes letter by letter."""

    def __init__(self, script):
        self.script = script
        self.requests = []

    @property
    def info(self):
        return ClientInfo("chunked", "chunked")

    async def respond(self, request, emit):
        self.requests.append(request)
        builder = ReplyBuilder(request, emit, "chunked")
        await asyncio.sleep(0)
        for piece in self.script(request):
            if isinstance(piece, Reasoning):
                builder.reasoning(piece.text)
            elif isinstance(piece, ToolCall):
                draft = builder.call(piece.name)
                for letter in json.dumps(piece.arguments):
                    builder.arguments(draft, letter)
            else:
                builder.text(piece)
        return builder.finish(usage=Usage(1, 1, provider="chunked", model="chunked"))
