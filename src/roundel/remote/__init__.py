"""Agents that run somewhere else. `A2AAgent` needs the `a2a` extra."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.remote.a2a import A2AAgent
    from roundel.remote.agui import AGUIAgent

__all__ = ["A2AAgent", "AGUIAgent"]
__getattr__ = lazy_exports(__name__, {"A2AAgent": "a2a", "AGUIAgent": "agui"})
