"""Every scenario, for every kind of agent in every position, through every way in, durable and not.

A test holds the conversations of all agents at once, and names those that went wrong. To hold only some, set
ROUNDEL_SUITE_ONLY to a regular expression, such as "codeact-as_tool".

A durable run costs about three times as much. So there, an agent goes through each scenario by one way in, and takes
the next way for the next scenario. With ROUNDEL_SUITE_FULL=1, it goes through each by all of them.
"""

import asyncio
import os
import re
import traceback
import uuid
from collections import defaultdict

import pytest
import pytest_asyncio

from roundel import as_chat_client
from roundel.errors import UsageError
from roundel.hosting import Caller
from tests.conversation_suite.agents import KINDS, setups
from tests.conversation_suite.conversation import Conversation
from tests.conversation_suite.drivers import Code
from tests.conversation_suite.scenarios import FROM_CODE, SCENARIOS, WITH_OTHERS, late_result
from tests.conversation_suite.site import DRIVERS, open_site

PATIENCE = 150
"""Seconds for one conversation, which shares its event loop with all the others, perhaps on a busy machine."""

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(2 * PATIENCE)]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    async with open_site(tmp_path_factory.mktemp("direct"), is_durable=False) as site:
        yield site


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def durable_site(tmp_path_factory):
    async with open_site(tmp_path_factory.mktemp("durable"), is_durable=True) as site:
        yield site


@pytest.mark.xdist_group("conversations")
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_direct(site, scenario, driver):
    stride = 1 if os.environ.get("ROUNDEL_SUITE_FULL") else driver.stride
    chosen = list(setups(scenario.guarded))[SCENARIOS.index(scenario) % stride :: stride]
    await hold_all(site, scenario, dict.fromkeys(chosen, driver))


@pytest.mark.xdist_group("durable-conversations")
@pytest.mark.parametrize("shift", range(len(DRIVERS) if os.environ.get("ROUNDEL_SUITE_FULL") else 1))
@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_durable(durable_site, scenario, shift):
    numbered = enumerate(setups(scenario.guarded), SCENARIOS.index(scenario) + shift)
    await hold_all(durable_site, scenario, {setup: DRIVERS[number % len(DRIVERS)] for number, setup in numbered})


@pytest.mark.xdist_group("conversations")
@pytest.mark.parametrize("shift", range(len(DRIVERS) if os.environ.get("ROUNDEL_SUITE_FULL") else 1))
@pytest.mark.parametrize("scenario", WITH_OTHERS)
async def test_waiting_for_others(site, scenario, shift):
    await hold_all(site, scenario, in_turn(scenario, shift))


@pytest.mark.xdist_group("durable-conversations")
@pytest.mark.parametrize("scenario", WITH_OTHERS)
async def test_waiting_for_others_durably(durable_site, scenario):
    await hold_all(durable_site, scenario, in_turn(scenario, 1))


def in_turn(scenario, shift):
    """One way in for each agent. A custom agent has no `ToolContext` to defer with."""
    kinds = [kind for kind in KINDS if "remote" not in kind and (kind, scenario) != ("custom", late_result)]
    chosen = [setup for setup in setups(scenario.guarded) if setup.kind in kinds]
    return {
        setup: DRIVERS[(number + kinds.index(setup.kind)) % len(DRIVERS)] for number, setup in enumerate(chosen, shift)
    }


@pytest.mark.xdist_group("conversations")
async def test_replaced_output_leaves_the_files_with_no_help_from_other_runs(tmp_path):
    """Each erasure empties SQLite's log, so among concurrent runs one could hide that another's is missing."""
    kept = []
    async with open_site(tmp_path, is_durable=False) as site:
        for setup in setups("whole"):
            chat = Conversation(setup, Code(site, setup.name, Caller(uuid.uuid4().hex, "acme")))
            assert (await chat.say(f"confide:{chat.word}")).text.endswith("Well, [redacted]")
            if f"PRIVATE-{chat.word}".encode() in site.stored_bytes():
                kept.append(setup.name)
    assert kept == []


@pytest.mark.xdist_group("conversations")
@pytest.mark.parametrize("scenario", FROM_CODE)
async def test_what_only_code_can_send(site, scenario):
    await hold_all(site, scenario, dict.fromkeys(setups(scenario.guarded), Code))


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"chat", "codeact"}))
async def test_an_agent_that_would_ignore_options_is_no_chat_client_unless_allowed(kind):
    with pytest.raises(UsageError, match="allow_non_chat_agents"):
        as_chat_client(KINDS[kind]("http://127.0.0.1"))


async def hold_all(site, scenario, drivers):
    owner = Caller(uuid.uuid4().hex, "acme")
    chats = [Conversation(setup, driver(site, setup.name, owner)) for setup, driver in drivers.items()]
    chats = [chat for chat in chats if re.search(os.environ.get("ROUNDEL_SUITE_ONLY", ""), chat.name)]
    assert chats
    problems = defaultdict(list)

    async def hold(chat):
        try:
            async with asyncio.timeout(PATIENCE):
                await scenario(chat)
                chat.check_calls_have_results()
                await chat.check_usage()
        except Exception as error:
            problems[_describe(error)].append(chat.name)

    await asyncio.gather(*map(hold, chats))
    if any(chat.never_kept for chat in chats):
        kept = {"The export": (await site.export(owner)).encode(), "A file": site.stored_bytes()}
        for where, content in kept.items():
            for chat in chats:
                if any(text.encode() in content for text in chat.never_kept):
                    problems[f"  {where} holds text that must not be kept."].append(chat.name)
    if problems:
        pytest.fail("\n\n".join(f"{' '.join(names)}\n{problem}" for problem, names in problems.items()), pytrace=False)


def _describe(error):
    cause = error.__cause__ if isinstance(error, TimeoutError) and error.__cause__ else error  # shows where it waited
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if "conversation_suite" in frame.filename]
    lines = [f"  {frame.name}, line {frame.lineno}: {frame.line}" for frame in frames[1:]]
    return "\n".join([*lines, f"  {error!r}"[:1000]])
