"""Builds a client from a string such as "ollama:qwen3:8b"."""

from typing import Any

from roundel import providers
from roundel.chat.client import ChatClient
from roundel.errors import UsageError
from roundel.protocols.servers import SERVERS

_RESPONSES = {"openai-responses": None, "azure-responses": "azure"}


def client_for(name: str, **settings: Any) -> ChatClient:
    """The client for "provider:model", set up from that provider's environment variables.

    `settings` go to its constructor. Plain "local" is the default embedded model.
    """
    provider, _, model = name.partition(":")
    if provider == "local":
        return providers.Local(model, **settings) if model else providers.Local(**settings)
    if model and provider == "anthropic":
        return providers.Anthropic(model, **settings)
    if model and provider in _RESPONSES:
        return providers.OpenAIResponses(model, provider=_RESPONSES[provider], **settings)
    if model and provider in SERVERS:
        # OPENAI_BASE_URL often names another maker's server, whose host name then picks the dialect.
        return providers.OpenAIChat(model, provider=None if provider == "openai" else provider, **settings)
    known = ", ".join(sorted([*SERVERS, *_RESPONSES, "anthropic", "local"]))
    raise UsageError(
        f'{name!r} does not name a model. Write "provider:model", such as "openai:gpt-6-luna". '
        f"The providers are {known}."
    )
