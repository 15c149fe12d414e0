"""Helpers for testing programs that use Roundel."""

from roundel.testing.scripted import ScriptedClient, call
from roundel.testing.store_contract import HostStoreContract, StoreContract

__all__ = ["HostStoreContract", "ScriptedClient", "StoreContract", "call"]
