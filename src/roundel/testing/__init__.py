"""Helpers for testing programs that use Roundel."""

from roundel.testing.scripted import ScriptedClient, call

__all__ = ["ScriptedClient", "call"]
