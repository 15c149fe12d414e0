"""Large AG-UI requests, for the feature benchmarks and the soak."""

import base64
import random

from common import Json

MB = 1_000_000
SENTENCE = "Where is my order? It should have come last week. "
FOREIGN = "Où est ma commande ? 我的订单在哪里 Где мой заказ 📦 "


def text(size: int, sentence: str = SENTENCE) -> str:
    """About `size` bytes of UTF-8."""
    return sentence * max(1, size // len(sentence.encode()))


def said(content: str | list[Json], id: str = "u") -> Json:
    return {"id": id, "role": "user", "content": content}


def transcript(messages: int) -> list[Json]:
    """So many earlier messages, which must be an even number, and then a question."""
    return [
        {"id": f"m{n}", "role": ("user", "assistant")[n % 2], "content": f"{n} {text(200)}"}
        for n in range(messages + 1)
    ]


def picture(size: int) -> bytes:
    return b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(size)


def with_picture(size: int) -> Json:
    source = {"type": "data", "mimeType": "image/png", "value": base64.b64encode(picture(size)).decode()}
    return said([{"type": "text", "text": "What is this?"}, {"type": "image", "source": source}])


def tools(count: int) -> list[Json]:
    fields = {name: {"type": "string", "description": f"The {name}."} for name in ("order", "reason", "note")}
    schema = {"type": "object", "properties": fields, "required": ["order"]}
    return [{"name": f"tool_{n}", "description": text(100), "parameters": schema} for n in range(count)]


def rows(size: int) -> list[Json]:
    """About `size` bytes of JSON."""
    return [{"id": n, "title": SENTENCE, "done": False, "tags": ["a", "b"]} for n in range(size // 104)]
