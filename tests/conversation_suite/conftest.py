import pytest

pytest.register_assert_rewrite("tests.conversation_suite.scenarios", "tests.conversation_suite.conversation")
