from functools import partial

import pytest

from tests.knowledge.support import raw_text
from tests.support.agui import new_host


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def stored(request, url):
    """Gives all that the store holds, as text."""
    return partial(raw_text, url, None if url.startswith("sqlite") else request.getfixturevalue("postgres"))


@pytest.fixture
async def host(url):
    """A host that is not started."""
    host = new_host(store=url)
    yield host
    await host.store.aclose()
