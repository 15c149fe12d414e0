"""Builds a client from a string such as "ollama:qwen3:8b"."""

from typing import Any

from roundel import providers
from roundel.chat.client import ChatClient
from roundel.errors import UsageError


def client_for(name: str, **settings: Any) -> ChatClient:
    """The client for "provider:model", set up from that provider's environment variables."""
    provider, _, model = name.partition(":")
    if provider == "local":
        return providers.Local(model, **settings) if model else providers.Local(**settings)
    if provider == "openai" and model:
        return providers.OpenAIChat(model, **settings)
    if provider == "ollama" and model:
        return providers.OpenAIChat(model, **{"base_url": "http://127.0.0.1:11434/v1", **settings})
    raise UsageError(f'{name!r} does not name a model. Write "provider:model", such as "openai:gpt-4.1-mini".')
