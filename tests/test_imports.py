import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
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


def test_no_module_imports_itself_by_way_of_others():
    """Imports for type hints and inside functions count too."""
    graph = grimp.build_graph("roundel", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
