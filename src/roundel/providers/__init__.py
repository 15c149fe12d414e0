"""Chat clients for real models. Each is imported when it is first used."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.providers.openai_chat import OpenAIChat

__all__ = ["OpenAIChat"]
__getattr__ = lazy_exports(__name__, {"OpenAIChat": "openai_chat"})
