"""Stand-ins for Bedrock's Converse and Gemini's own API, which Vertex AI shares."""

import json
import struct
import zlib
from functools import cache

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.providers.upstream import KEY, Reply, halves, sse
from tests.support.models import CLAUDE_ON_BEDROCK, GEMINI


def frame(kind, payload):
    """One message of Amazon's binary event stream."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


class Bedrock:
    name = f"bedrock:us.anthropic.{CLAUDE_ON_BEDROCK}"
    overflow = "Input is too long for requested model."

    @staticmethod
    def settings(url):
        return {"aws_access_key_id": "AKIDEXAMPLE", "aws_secret_access_key": KEY, "aws_region_name": "us-east-1"}

    @staticmethod
    def events(text="", calls=(), thought=None, ending="stop"):
        blocks = []
        if thought:
            thinking = [*({"text": half} for half in halves(thought)), {"signature": "c2VhbGVk"}]
            blocks.append((None, [{"reasoningContent": each} for each in thinking]))
        if text:
            blocks.append((None, [{"text": half} for half in halves(text)]))
        for id, name, arguments in calls:
            pieces = [{"toolUse": {"input": half}} for half in halves(arguments)]
            blocks.append(({"toolUse": {"toolUseId": id, "name": name}}, pieces))
        yield frame("messageStart", {"role": "assistant"})
        for index, (start, deltas) in enumerate(blocks):
            if start:
                yield frame("contentBlockStart", {"contentBlockIndex": index, "start": start})
            yield from (frame("contentBlockDelta", {"contentBlockIndex": index, "delta": delta}) for delta in deltas)
            yield frame("contentBlockStop", {"contentBlockIndex": index})
        reason = "tool_use" if calls else {"stop": "end_turn", "length": "max_tokens"}[ending]
        yield frame("messageStop", {"stopReason": reason})
        usage = {"inputTokens": 6, "cacheReadInputTokens": 4, "outputTokens": 5, "totalTokens": 15}
        yield frame("metadata", {"usage": usage, "metrics": {"latencyMs": 1}})

    @classmethod
    def says(cls, *given, **named):
        return b"".join(cls.events(*given, **named))

    @classmethod
    def begun(cls):
        """A stream up to its first word."""
        return b"".join(list(cls.events("Hello there."))[:2])

    @staticmethod
    def fails(message, status):
        return Reply({"message": message}, status)

    @staticmethod
    def refusals(body):
        # Claude's own rules hold on Bedrock too: pydantic_ai/profiles/anthropic.py.
        if {"temperature", "topP"} & body.get("inferenceConfig", {}).keys():
            yield "`temperature` is deprecated for this model."
        if {"any", "tool"} & body.get("toolConfig", {}).get("toolChoice", {}).keys():
            yield 'tool_choice: type "tool" and "any" are not supported for this model.'
        if body.get("additionalModelRequestFields", {}).get("thinking", {}).get("type") in ("enabled", "disabled"):
            yield '"thinking.type.enabled" is not supported for this model.'


class Gemini(Bedrock):
    name = f"litellm:gemini/{GEMINI}"
    overflow = "The input token count (9) exceeds the maximum number of tokens allowed (8)."

    @staticmethod
    def settings(url):
        return {"api_key": KEY}

    @staticmethod
    def events(text="", calls=(), thought=None, ending="stop"):
        parts = [{"text": half, "thought": True} for half in halves(thought or "") if half]
        parts += [{"text": half} for half in halves(text) if half]
        for index, (_, name, arguments) in enumerate(calls):
            signature = {} if index else {"thoughtSignature": "c2VhbGVk"}
            parts.append({"functionCall": {"name": name, "args": json.loads(arguments)}, **signature})
        yield from (sse({"candidates": [{"content": {"role": "model", "parts": [part]}}]}) for part in parts)
        last = {"content": {"role": "model", "parts": [{"text": ""}]}}
        last["finishReason"] = {"stop": "STOP", "length": "MAX_TOKENS"}[ending]
        usage = {"promptTokenCount": 10, "cachedContentTokenCount": 4, "candidatesTokenCount": 5, "totalTokenCount": 15}
        yield sse({"candidates": [last], "usageMetadata": usage})

    @classmethod
    def begun(cls):
        return next(cls.events("Hello there."))

    @staticmethod
    def fails(message, status):
        return Reply({"error": {"code": status, "message": message}}, status)

    @staticmethod
    def refusals(body):
        # ai.google.dev/gemini-api/docs/thinking, as tabled in pydantic_ai/profiles/google.py.
        level = body.get("generationConfig", {}).get("thinkingConfig", {}).get("thinkingLevel", "low")
        if level.lower() not in ("low", "medium", "high"):
            yield f"Thinking level {level.upper()} is not supported for this model."


class Vertex(Gemini):
    name = f"vertex:{GEMINI}"

    @staticmethod
    def settings(url):
        account = {"type": "service_account", "client_email": "test@example.com", "private_key": private_key()}
        account["token_uri"] = f"{url}/token"
        return {"vertex_credentials": json.dumps(account), "vertex_project": "mine", "vertex_location": "global"}


@cache
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
