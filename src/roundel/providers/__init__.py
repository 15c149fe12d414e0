"""Chat clients for real models. Each is imported when it is first used."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.providers.local import Local
    from roundel.providers.named import client_for
    from roundel.providers.openai_chat import OpenAIChat

__all__ = ["Local", "OpenAIChat", "client_for"]
__getattr__ = lazy_exports(__name__, {"Local": "local", "OpenAIChat": "openai_chat", "client_for": "named"})
