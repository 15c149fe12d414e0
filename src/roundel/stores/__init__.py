"""Session stores."""

from roundel.agents.store import SessionStore
from roundel.errors import UsageError
from roundel.stores.sqlite import MemoryStore, SqliteStore

__all__ = ["MemoryStore", "SqliteStore", "store_from_url"]


def store_from_url(url: str) -> SessionStore:
    """The store for `sqlite:///relative.db` or `sqlite:////absolute.db`."""
    scheme, _, rest = url.partition("://")
    if scheme == "sqlite" and rest in ("", "/:memory:"):
        return MemoryStore()
    if scheme == "sqlite" and rest.startswith("/") and rest[1:]:
        return SqliteStore(rest[1:])
    raise UsageError("A store's URL is sqlite:///relative.db or sqlite:////absolute.db.")
