"""Stand-ins for Bedrock's Converse and Gemini's own API, which Vertex AI shares."""

import json
import os
import socket
import struct
import zlib
from functools import cache

import botocore.session
import pytest
from botocore.validate import ParamValidator
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from roundel.providers import client_for
from tests.providers.upstream import KEY, Reply, halves, sse
from tests.support.models import CLAUDE_ON_BEDROCK, GEMINI


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Switches off the SDKs' search for credentials, and fails a test that would reach any other host."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GEMINI_", "VERTEX")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    resolve, others = socket.getaddrinfo, []

    def guarded(host, *given, **named):
        if host != "127.0.0.1":
            others.append(host)
            raise OSError(f"A test tried to reach {host}.")
        return resolve(host, *given, **named)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert others == []


def frame(kind, payload, message_type="event"):
    """One message of Amazon's binary event stream."""
    fields = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


@cache
def converse_request():
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("ConverseStream").input_shape


class Cloud:
    """An API that LiteLLM speaks for us."""

    @classmethod
    def connect(cls, url, model, settings):
        root = url.removesuffix("/v1")
        return client_for(cls.name, base_url=root, **cls.settings(root) | settings)

    @classmethod
    def fault_in(cls, request, body):
        return next(cls.refusals(body), None)

    @classmethod
    def says(cls, *given, **named):
        return b"".join(cls.events(*given, **named))


class Bedrock(Cloud):
    name = f"bedrock:us.anthropic.{CLAUDE_ON_BEDROCK}"
    overflow = "Input is too long for requested model."
    credential = ("authorization", "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/")
    error = frame("internalServerException", {"message": "The GPU melted."}, "exception")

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
        reason = {"stop": "tool_use" if calls else "end_turn", "length": "max_tokens", "refusal": "content_filtered"}[
            ending
        ]
        yield frame("messageStop", {"stopReason": reason})
        usage = {"inputTokens": 6, "cacheReadInputTokens": 4, "outputTokens": 5, "totalTokens": 15}
        yield frame("metadata", {"usage": usage, "metrics": {"latencyMs": 1}})

    @classmethod
    def begun(cls):
        """A stream up to its first word."""
        return b"".join(list(cls.events("Hello there."))[:2])

    @staticmethod
    def fails(message, status):
        return Reply({"message": message}, status)

    @staticmethod
    def refusals(body):
        # The API's own description, as botocore ships it.
        shape = converse_request()
        report = ParamValidator().validate(body | {"modelId": "model"}, shape)
        if report.has_errors():
            yield report.generate_report()
        # litellm/llms/bedrock/chat/converse_transformation.py
        blocks = [block for message in body["messages"] for block in message["content"]]
        if "toolConfig" not in body and any(
            "toolUse" in block for block in blocks
        ):  # LiteLLM's converse_transformation.py
            yield "The toolConfig field must be defined when using toolUse and toolResult content blocks."
        # Claude's own rules hold on Bedrock too: pydantic_ai/profiles/anthropic.py.
        if {"temperature", "topP"} & body.get("inferenceConfig", {}).keys():
            yield "`temperature` is deprecated for this model."
        if {"any", "tool"} & body.get("toolConfig", {}).get("toolChoice", {}).keys():
            yield 'tool_choice: type "tool" and "any" are not supported for this model.'
        if body.get("additionalModelRequestFields", {}).get("thinking", {}).get("type") in ("enabled", "disabled"):
            yield '"thinking.type.enabled" is not supported for this model.'


class Gemini(Cloud):
    name = f"litellm:gemini/{GEMINI}"
    overflow = "The input token count (9) exceeds the maximum number of tokens allowed (8)."
    credential = ("x-goog-api-key", KEY)
    error = sse({"error": {"code": 500, "message": "The GPU melted.", "status": "INTERNAL"}})

    @staticmethod
    def settings(url):
        return {"api_key": KEY}

    @staticmethod
    def events(text="", calls=(), thought=None, ending="stop"):
        parts = [{"text": half, "thought": True} for half in halves(thought or "") if half]
        parts += [{"text": half} for half in halves(text) if half]
        for index, (id, name, arguments) in enumerate(calls):
            signature = {} if index else {"thoughtSignature": "c2VhbGVk"}
            # It sends arguments whole, so a call that is cut off has none.
            call = {"id": id, "name": name, "args": json.loads(arguments) if arguments and ending == "stop" else {}}
            parts.append({"functionCall": call, **signature})
        yield from (sse({"candidates": [{"content": {"role": "model", "parts": [part]}}]}) for part in parts)
        last = {"content": {"role": "model", "parts": [{"text": ""}]}}
        last["finishReason"] = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[ending]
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
    credential = ("authorization", "Bearer granted")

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


# In one group, so that one worker pays for LiteLLM's import.
CLOUDS = [pytest.param(cloud, marks=pytest.mark.xdist_group("litellm")) for cloud in (Bedrock, Gemini, Vertex)]
