import pytest

from tests.stores.released.format1 import has_history

# The other tests of format 1 can use a recording, but this one needs the released code itself.
collect_ignore = [] if has_history() else ["test_released_worker.py"]


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def empty_url(request, tmp_path):
    return f"sqlite:///{tmp_path}/desk.db" if request.param == "SQLite" else request.getfixturevalue("postgres_url")
