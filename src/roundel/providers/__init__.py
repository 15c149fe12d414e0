"""Chat clients for real models. Each is imported when it is first used."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.providers.anthropic import Anthropic
    from roundel.providers.litellm import LiteLLM
    from roundel.providers.local import Local
    from roundel.providers.named import client_for
    from roundel.providers.openai_chat import OpenAIChat
    from roundel.providers.openai_responses import OpenAIResponses

__all__ = ["Anthropic", "LiteLLM", "Local", "OpenAIChat", "OpenAIResponses", "client_for"]
if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = lazy_exports(
        __name__,
        {
            "Anthropic": "anthropic",
            "LiteLLM": "litellm",
            "Local": "local",
            "OpenAIChat": "openai_chat",
            "OpenAIResponses": "openai_responses",
            "client_for": "named",
        },
    )
