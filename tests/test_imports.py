import subprocess
import sys

import pytest

SERVERS = {"starlette", "uvicorn", "roundel.hosting"}
PROVIDERS = {"aiohttp", "roundel.providers"}
EXTRAS = {"a2a", "asyncpg", "dbos", "huggingface_hub", "mcp", "mistralrs", "openai", "opentelemetry", "redis"}
NEVER = EXTRAS | {"pydantic_monty", "pytest", "rich", "typer"}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from roundel import SessionStore", SERVERS | PROVIDERS),
        ("from roundel.stores import SqliteStore", SERVERS | PROVIDERS),
        ("from roundel.testing import ScriptedClient, StoreContract", SERVERS | PROVIDERS),
        ("from roundel.hosting import Host", PROVIDERS),
    ],
)
def test_an_import_loads_only_what_it_needs(statement, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"], text=True)
    assert "roundel" in loaded.split()
    assert not (unwanted | NEVER).intersection(loaded.split())
