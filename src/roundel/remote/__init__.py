"""Agents that run somewhere else. `A2AAgent` needs the `a2a` extra."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.remote.agui import AGUIAgent

__all__ = ["AGUIAgent"]
__getattr__ = lazy_exports(__name__, {"AGUIAgent": "agui"})
