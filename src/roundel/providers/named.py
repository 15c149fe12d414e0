"""Builds a client from a string such as "ollama:qwen3:8b"."""

from typing import Any

from roundel.chat.client import ChatClient
from roundel.errors import UsageError
from roundel.protocols.servers import SERVERS
from roundel.providers.anthropic import Anthropic
from roundel.providers.openai_chat import OpenAIChat
from roundel.providers.openai_either import openai_client
from roundel.providers.openai_responses import OpenAIResponses

_OPENAI_NAMES = ("openai", "openai-chat", "openai-responses", "azure", "azure-chat", "azure-responses")
_THROUGH_LITELLM = {"bedrock": "bedrock/", "vertex": "vertex_ai/", "litellm": ""}
_NAMES = sorted({*SERVERS, *_OPENAI_NAMES, *_THROUGH_LITELLM, "anthropic", "local"})


def client_for(name: str, **settings: Any) -> ChatClient:
    """The client for "provider:model", set up from that provider's environment variables.

    `settings` go to its constructor. Plain "local" is the default embedded model.
    """
    prefix, _, model = name.partition(":")
    if prefix not in _NAMES or not (model or prefix == "local"):
        raise UsageError(
            f'{name!r} does not name a model. Write "provider:model", such as "openai:gpt-6-luna". '
            f"The providers are {', '.join(_NAMES)}."
        )
    provider, _, api = prefix.partition("-")
    # Only "openai:" can be told to speak another server's dialect.
    dialect = settings.pop("provider", None)
    if provider != "openai":
        if dialect not in (None, provider):
            raise UsageError(f"{name!r} names its provider already. Leave out provider={dialect!r}.")
        dialect = provider
    if provider == "local":
        from roundel.providers.local import DEFAULT_MODEL, Local

        return Local(model or DEFAULT_MODEL, **settings)
    if provider in _THROUGH_LITELLM:
        from roundel.providers.litellm import LiteLLM

        return LiteLLM(_THROUGH_LITELLM[provider] + model, **settings)
    if provider == "anthropic":
        return Anthropic(model, **settings)
    if api == "responses":
        return OpenAIResponses(model, provider=dialect, **settings)
    if prefix in ("openai", "azure"):
        # With no dialect, the host name picks one: OPENAI_BASE_URL often names another maker's server.
        return openai_client(model, dialect, **settings)
    return OpenAIChat(model, provider=dialect, **settings)
