import pytest

from roundel.runtime.durable import database

pytest.register_assert_rewrite("tests.conversation_suite.scenarios", "tests.conversation_suite.conversation")


@pytest.fixture(scope="module", autouse=True)
def patient_queue():
    """The suite queues dozens of runs at once, beside other tests. That its database is slow is then no outage."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "PATIENCE", 60.0)
        yield
