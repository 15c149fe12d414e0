import pytest

from roundel.stores import PostgresStore
from roundel.testing import StoreContract

pytestmark = pytest.mark.xdist_group("postgres")


class TestPostgresStore(StoreContract):
    @pytest.fixture
    def store(self, postgres_url):
        return PostgresStore(postgres_url)


class TestBehindPgBouncer(StoreContract):
    @pytest.fixture
    def store(self, postgres, postgres_url):
        with postgres.pgbouncer(postgres_url) as url:
            yield PostgresStore(url)
