"""Agents that run somewhere else. `A2AAgent` needs the `a2a` extra."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.remote.a2a import A2AAgent
    from roundel.remote.agui import AGUIAgent

__all__ = ["A2AAgent", "AGUIAgent"]
if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = lazy_exports(__name__, {"A2AAgent": "a2a", "AGUIAgent": "agui"})
