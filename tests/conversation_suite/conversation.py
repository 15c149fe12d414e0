"""What a scenario is given, and what must hold at the end of every one."""

import uuid
from collections import Counter

from tests.conversation_suite.models import LOGS


class Conversation:
    """One user and one agent. `word` is in no other conversation."""

    def __init__(self, setup, driver):
        self.setup = setup
        self.driver = driver
        self.name = f"{setup.name}-{type(driver).__name__}"
        self.log = LOGS[driver.owner.user, setup.name]
        self.word = uuid.uuid4().hex
        self.never_kept = []
        """Text that no export and no file may hold, which is checked once all conversations have ended."""
        self._host = driver.site.host
        self._filter = {"tenant": driver.owner.tenant, "user": driver.owner.user, "agent": setup.name}

    async def say(self, text):
        await self.driver.start(text)
        return await self.driver.finish()

    async def answer(self, approval, *, approved):
        await self.driver.start_answer(approval, approved)
        return await self.driver.finish()

    async def start_hanging(self):
        """Returns while the model is in the middle of its answer."""
        await self.driver.start(f"hang:{self.word}")
        await self.log.is_hanging.wait()

    async def titles(self):
        return [thread.title async for thread in self._host.threads.list(**self._filter)]

    async def run_statuses(self):
        """Oldest first."""
        return [run.status async for run in self._host.runs.list(**self._filter)][::-1]

    async def shown(self):
        """Each thing that a person can be shown, as text."""
        return {
            "read": repr(await self.driver.read()),
            "thread": repr(await self.driver.thread.read()),
            "rejoin": repr(await self.driver.rejoin()),
            "title": repr(await self.titles()),
        }

    def sent(self, *, since=0, model=None, remote=True):
        """What models were sent, as text."""
        calls = [call for call in self.log.calls[since:] if model in (None, call.model)]
        return repr([call.messages for call in calls if remote or not call.is_remote])

    def check_calls_have_results(self):
        for call in self.log.calls:
            asked = [each.id for message in call.messages for each in message.tool_calls]
            answered = [each.call_id for message in call.messages for each in message.tool_results]
            assert sorted(asked) == sorted(answered)

    async def check_usage(self):
        """The report has each model's own counts, and an estimate for each call that broke off."""
        rows = await self._host.usage.report(**self._filter, by=["provider", "model"])
        self._check_remote_usage([row for row in rows if row.provider == "remote"])
        rows = [row for row in rows if row.provider != "remote"]
        calls = [call for call in self.log.calls if not call.is_remote]
        assert {row.model: row.calls for row in rows} == Counter(call.model for call in calls)
        for row in rows:
            usages = [call.usage for call in calls if call.model == row.model and call.usage]
            assert row.estimated_calls == row.calls - len(usages)
            assert row.reasoning_tokens == sum(usage.reasoning_tokens for usage in usages)
            estimated_input = row.input_tokens - sum(usage.input_tokens for usage in usages)
            estimated_output = row.output_tokens - sum(usage.output_tokens for usage in usages)
            if row.estimated_calls:
                assert estimated_input > 0
                assert estimated_output >= 0
            else:
                assert (estimated_input, estimated_output) == (0, 0)

    def _check_remote_usage(self, rows):
        """AG-UI reports what a remote's run used when that run finishes. A2A has no field for it."""
        used = sum(call.usage.input_tokens for call in self.log.calls if call.is_remote and call.usage)
        reported = sum(row.input_tokens for row in rows)
        assert reported == (used if self.setup.kind == "remote_agui" else 0)
