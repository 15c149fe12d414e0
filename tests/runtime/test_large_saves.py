"""A large attachment, result or message is saved in pieces, between which other tenants' saves have their turn."""

import base64
import random

import pytest

from roundel import Media, Message, Text, as_agent
from roundel.errors import StoreError
from roundel.stores import SqliteStore
from roundel.testing import ScriptedClient
from tests.runtime.test_threads import ADA, host_of
from tests.support.agui import connect

HALF_A_MEBIBYTE = 512 << 10


class Watched(SqliteStore):
    """Notes the bytes of each save, and fails those whose numbers are in `failing`."""

    def __init__(self, path, failing=()):
        super().__init__(path)
        self.sizes = []
        self.failing = failing

    async def save(self, lease, changes, **options):
        self.sizes.append(sum(len(row.body or b"") for row in changes.rows))
        if len(self.sizes) in self.failing:
            raise StoreError("The disk is busy.")
        await super().save(lease, changes, **options)


def with_photo(length):
    data = base64.b64encode(random.Random(length).randbytes(length // 4 * 3)).decode()
    return Message("user", [Text("See"), Media("image", "image/png", data)])


async def stored_after_a_turn(store, message):
    host = host_of(as_agent(ScriptedClient(otherwise="Nice.")), store=store)
    async with host.lifespan():
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run(message)
        saved = await thread.read()
    await store.aclose()
    return saved.messages[0]


@pytest.mark.parametrize("pieces", [1, 2, 9, 20])
@pytest.mark.parametrize("surplus", [-4, 0, 4])
async def test_a_photo_of_any_length_comes_back_whole_and_no_save_is_large(tmp_path, pieces, surplus):
    store = Watched(tmp_path / "store.db")
    message = with_photo(pieces * HALF_A_MEBIBYTE + surplus)
    assert await stored_after_a_turn(store, message) == message
    assert max(store.sizes) < 1.1 * HALF_A_MEBIBYTE


@pytest.mark.parametrize("in_parts", [False, True])
async def test_a_very_long_message_is_found_and_comes_back_whole_to_code_and_to_a_client(tmp_path, in_parts):
    store = Watched(tmp_path / "store.db")
    text = "Filler. " * 100 + "Zeppelin. " + "Déjà vu. " * 300_000
    message = Message("user", [Text(text), Text("And more.")] if in_parts else text)
    host = host_of(as_agent(ScriptedClient(otherwise="Nice.")), store=store)
    async with connect(host) as client:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run(message)
        assert (await thread.read()).messages[0] == message
        assert text in str((await client.thread("t"))["messages"][0]["content"])
        assert [row.id async for row in host.threads.list(tenant=ADA.tenant, search="zeppelin")] == ["t"]
    await store.aclose()
    assert max(store.sizes) < 1.2 * HALF_A_MEBIBYTE


async def test_a_piece_that_could_not_be_saved_goes_with_the_next_save(tmp_path):
    store = Watched(tmp_path / "store.db", failing={3})
    message = with_photo(5 * HALF_A_MEBIBYTE)
    assert await stored_after_a_turn(store, message) == message


async def test_pieces_of_a_turn_that_was_never_saved_are_erased_with_their_tenant(tmp_path):
    store = Watched(tmp_path / "store.db", failing=range(3, 1000))
    message = with_photo(5 * HALF_A_MEBIBYTE)
    piece = message.parts[1].data[HALF_A_MEBIBYTE:][:100].encode()
    host = host_of(as_agent(ScriptedClient(otherwise="Nice.")), store=store)
    async with host.lifespan():
        with pytest.raises(StoreError):
            await host.thread("desk", "t", owner=ADA).run(message)
        assert any(piece in path.read_bytes() for path in tmp_path.iterdir())
        await host.erase(tenant=ADA.tenant)
    await store.aclose()
    assert not any(piece in path.read_bytes() for path in tmp_path.iterdir())
