"""Middleware for `use()`. Each kind wraps a client, an agent or an agent that serves as a client."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports

if TYPE_CHECKING:
    from roundel.middleware.accounts import BudgetStore, MemoryBudgets
    from roundel.middleware.budget import BudgetError, CostBudget, TokenBudget
    from roundel.middleware.cache import Cache
    from roundel.middleware.cache_stores import CacheStore, MemoryCache, SqliteCache
    from roundel.middleware.compaction import Summarize, Window
    from roundel.middleware.context import Context, ContextProviders, ToolHooks
    from roundel.middleware.fallback import Fallback
    from roundel.middleware.guard import Blocked, Guard, guarded
    from roundel.middleware.limits import ConcurrencyLimit, MemoryRates, RateLimit, RateLimitError, RateStore
    from roundel.middleware.logs import Logging
    from roundel.middleware.redact import Redact
    from roundel.middleware.redis import RedisBudgets as RedisBudgets
    from roundel.middleware.redis import RedisCache as RedisCache
    from roundel.middleware.redis import RedisRates as RedisRates
    from roundel.middleware.telemetry import Telemetry

__all__ = [
    "Blocked",
    "BudgetError",
    "BudgetStore",
    "Cache",
    "CacheStore",
    "ConcurrencyLimit",
    "Context",
    "ContextProviders",
    "CostBudget",
    "Fallback",
    "Guard",
    "Logging",
    "MemoryBudgets",
    "MemoryCache",
    "MemoryRates",
    "RateLimit",
    "RateLimitError",
    "RateStore",
    "Redact",
    "SqliteCache",
    "Summarize",
    "Telemetry",
    "TokenBudget",
    "ToolHooks",
    "Window",
    "guarded",
]
_MODULES = {
    "accounts": ("BudgetStore", "MemoryBudgets"),
    "budget": ("BudgetError", "CostBudget", "TokenBudget"),
    "cache": ("Cache",),
    "cache_stores": ("CacheStore", "MemoryCache", "SqliteCache"),
    "compaction": ("Summarize", "Window"),
    "context": ("Context", "ContextProviders", "ToolHooks"),
    "fallback": ("Fallback",),
    "guard": ("Blocked", "Guard", "guarded"),
    "limits": ("ConcurrencyLimit", "MemoryRates", "RateLimit", "RateLimitError", "RateStore"),
    "logs": ("Logging",),
    "redact": ("Redact",),
    "redis": ("RedisBudgets", "RedisCache", "RedisRates"),  # not in __all__: a star import would need the extra
    "telemetry": ("Telemetry",),
}
if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = lazy_exports(__name__, {name: module for module, names in _MODULES.items() for name in names})
