"""The contract must fail the stores that it exists to catch."""

import pytest

from roundel import SessionKey
from roundel.errors import LeaseLostError
from roundel.stores import MemoryStore
from roundel.testing import StoreContract


class JoinsKeys(MemoryStore):
    def joined(self, key):
        return SessionKey("", "", ":".join(key))

    async def acquire(self, lease, ttl):
        return await super().acquire(lease._replace(key=self.joined(lease.key)), ttl)

    async def save(self, lease, changes, **options):
        await super().save(lease._replace(key=self.joined(lease.key)), changes, **options)

    async def get_session(self, key):
        return await super().get_session(self.joined(key))


class HidesLostLeases(MemoryStore):
    async def save(self, lease, changes, **options):
        try:
            await super().save(lease, changes, **options)
        except LeaseLostError:
            return


class NeverDeletes(MemoryStore):
    async def delete_session(self, key):
        return


@pytest.mark.parametrize(
    ("store", "test"),
    [
        (JoinsKeys, StoreContract.test_keys_that_look_alike_stay_apart),
        (HidesLostLeases, StoreContract.test_a_released_lease_cannot_write),
        (NeverDeletes, StoreContract.test_deletion_is_final),
    ],
)
def test_a_faulty_store_fails(store, test):
    with pytest.raises(AssertionError, match="The store gave"):
        test(StoreContract(), store())
