"""Helpers for testing programs that use Roundel."""

from roundel.testing.host_store_contract import HostStoreContract
from roundel.testing.scripted import ScriptedClient, call
from roundel.testing.store_contract import StoreContract

__all__ = ["HostStoreContract", "ScriptedClient", "StoreContract", "call"]
