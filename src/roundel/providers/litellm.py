"""The client for Bedrock, Vertex AI, Gemini's own API and the other providers that LiteLLM reaches."""

import os
from collections.abc import Container
from functools import partial
from typing import Any

from msgspec import json

from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.errors import ProviderConnectionError, ProviderError, ProviderTimeoutError, UsageError, needs_extra
from roundel.protocols.failures import provider_error
from roundel.protocols.litellm import arguments, plain_chunk
from roundel.protocols.models import Model
from roundel.protocols.openai.chat import on_chat
from roundel.protocols.openai.chat_reader import ChatReader
from roundel.protocols.prompt import Json, Prompt, add_extra
from roundel.providers.address import checked_key, missing_key, parse_url
from roundel.providers.attempts import Attempt, retrying
from roundel.providers.base import checked_headers, digest
from roundel.providers.http import SECRET_NAME, masked
from roundel.providers.remote_model import RemoteModel

# Unless told otherwise, LiteLLM downloads these two tables from GitHub.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")

with needs_extra("litellm"):
    import litellm
    import openai

litellm.suppress_debug_info = True  # it would print advice to stdout with every error
_CREDENTIALS = ("api_key", "aws_access_key_id", "vertex_credentials")
_IDENTITIES = (*_CREDENTIALS, "aws_profile_name", "aws_role_name")


class LiteLLM(RemoteModel):
    """A model by its name in LiteLLM, such as "bedrock/..." or "vertex_ai/...". Needs the `litellm` extra.

    `settings` are LiteLLM's own, such as `aws_region_name` or `vertex_project`. Credentials that are not given are
    found as that provider's SDK finds them, and are never sent to a `base_url` given here.
    """

    def __init__(self, model: str, *, idle_timeout: float = 300, max_retries: int = 2, **settings: Any) -> None:
        provider, _, name = model.partition("/")
        if not name or provider not in litellm.provider_list:
            raise UsageError(f'{model!r} does not name a model. Write "provider/model", as LiteLLM\'s manual does.')
        self.model = model
        self._provider = provider
        self._settings = _checked(settings)
        self._idle_timeout = idle_timeout
        self._max_retries = max_retries
        address = parse_url(settings["base_url"]).netloc if "base_url" in self._settings else None
        public = {name: value for name, value in self._settings.items() if not SECRET_NAME.search(name)}
        self._info = ClientInfo(provider, model, address, digest(public), "litellm")
        # One cloud serves several makers' models, and none takes another's signatures.
        self._issuer = f"litellm/{address or ''}/{model}"

    def __repr__(self) -> str:
        return f"<LiteLLM {self.model}>"

    @property
    def info(self) -> ClientInfo:
        return self._info

    @property
    def _media(self) -> Container[str]:
        # No URLs: LiteLLM would fetch them from this process.
        if "gemini" in self.model:
            return ("image", "pdf", "audio")
        return ("image", "pdf")

    def _accepts(self, model: str) -> Model:
        if model != self.model:
            raise UsageError(f"This client calls {self.model}. Make another LiteLLM for {model}.")
        return on_chat(model, False)

    async def _call(self, prompt: Prompt, request: Request, reply: ReplyBuilder) -> Response[Any]:
        call = partial(self._attempt, self._arguments_for(prompt), reply)
        return await retrying(call, reply, self.model, idle_timeout=self._idle_timeout, max_retries=self._max_retries)

    def _arguments_for(self, prompt: Prompt) -> Json:
        options = prompt.options
        given = arguments(prompt) | self._settings
        extra_body = dict(given.pop("extra_body", {}))
        add_extra(extra_body, options.extra_body or {})
        if "tools" in extra_body:  # LiteLLM would put them in place of the agent's
            given["tools"] = [*given.get("tools", ()), *extra_body.pop("tools")]
        if extra_body:
            given["extra_body"] = extra_body
        if options.extra_headers:
            given["extra_headers"] = given.get("extra_headers", {}) | checked_headers(options.extra_headers)
        return given

    async def _attempt(self, given: Json, reply: ReplyBuilder, attempt: Attempt) -> Response[Any]:
        reader = ChatReader(reply, self._provider, self.model)
        try:
            stream = await litellm.acompletion(
                **given, timeout=attempt.idle_timeout, max_retries=0, thought_signature_in_tool_call_id=False
            )
            try:
                async for chunk in stream:
                    fields = plain_chunk(chunk.model_dump(exclude_none=True))
                    reader.feed(b"data: %b\n\n" % json.encode(fields))
            finally:
                await stream.aclose()
        except openai.OpenAIError as error:  # the base of all LiteLLM's errors
            failure = _translated(error)
        else:
            return reader.finish()
        # Raised outside the handler, so that it is not chained to an error that may quote a key.
        named = given | given.get("extra_headers", {})
        secrets = [str(value) for name, value in named.items() if SECRET_NAME.search(name)]
        failure.args = (masked(str(failure), secrets),)
        raise failure


def _checked(settings: Json) -> Json:
    """LiteLLM takes a blank setting for a missing one, and would then use the environment's credentials."""
    given = {name: value for name, value in settings.items() if value is not None}
    if not given.keys() & _IDENTITIES:
        for name in _IDENTITIES:
            if name in settings:
                raise missing_key(name)
    if "api_key" in given:
        given["api_key"] = checked_key(given["api_key"])
    if "extra_headers" in given:
        given["extra_headers"] = checked_headers(given["extra_headers"])
    for name, value in given.items():
        if isinstance(value, str) and not value.strip():
            raise UsageError(f"{name} is blank. Give it a value, or leave it out to use the environment's.")
    if given.keys() & {"base_url", "api_base"} and not given.keys() & _CREDENTIALS:
        raise UsageError(f"With base_url=, pass one of {', '.join(_CREDENTIALS)} too, or set both in the environment.")
    return given


def _translated(error: Exception) -> ProviderError:
    error = getattr(error, "original_exception", None) or error  # what a failure in mid-stream wraps
    if isinstance(error, litellm.exceptions.Timeout):
        return ProviderTimeoutError(f"The model's server timed out: {error}")
    if isinstance(error, litellm.exceptions.APIConnectionError):
        return ProviderConnectionError(f"The connection to the model's server failed: {error}")
    return provider_error(str(error).encode(), getattr(error, "status_code", None))
