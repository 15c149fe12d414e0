from roundel.stores import SqliteStore
from tests.hosting.endpoints.agui.machine import check_conversations


def test_conversations_survive_any_mix_of_turns_answers_replays_and_faults(tmp_path):
    check_conversations(lambda: SqliteStore(tmp_path / "desk.db"))
