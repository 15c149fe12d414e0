"""A Hypothesis state machine that mistreats conversations. `check_conversations` runs it on any store."""

import asyncio
import itertools
import json
import uuid
from collections import Counter, defaultdict

import httpx
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from roundel import SessionStore, as_agent, tool
from roundel.errors import ProviderError, StoreError
from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import Changes
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import PICK, check_paired, result
from tests.support.agui import Client, Run, approve, user

# A user's message names the tools that the model will call at once.
WISHES = st.sampled_from(["refund", "chat", "look_up", "refund refund", "pick", "clerk", "pick look_up refund clerk"])
# What goes wrong, and at which of the run's model calls, tool calls and saves.
FAULTS = st.none() | st.tuples(st.sampled_from(["crash", "disconnect", "model"]), st.integers(0, 6))
# Choices are made modulo what exists, so that what Hypothesis draws never depends on timing.
CHOICES = st.integers(0, 7)


@SessionStore.register
class Mortal:
    """A store as one process sees it. Once that process is `dead`, none of its saves arrives."""

    def __init__(self, store, step):
        self.store, self._step, self.dead = store, step, False

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def save(self, lease, changes, **options):
        await self._step()
        if self.dead:
            self.abandoned = lease
            raise StoreError("The process is dead.")
        await self.store.save(lease, changes, **options)


class Conversations(RuleBasedStateMachine):
    """One caller's thread, replaced by a new one when it is deleted."""

    def __init__(self, open_store, seen):
        super().__init__()
        self.open_store, self.seen, self.runner = open_store, seen, asyncio.Runner()
        self.caller = Caller(user=uuid.uuid4().hex)  # so that examples can share a database
        self.numbers = itertools.count(7_000_000_000)
        self.fault, self.steps, self.left, self.prompts = None, 0, asyncio.Event(), []
        self.new_thread()
        self.runner.run(self.start())

    def new_thread(self):
        self.thread = str(next(self.numbers))
        self.kept = {}  # texts by message id, from finished runs, that the current branch must have
        self.paid, self.approved, self.sent = Counter(), set(), []

    async def start(self):
        @tool(approval=True)
        async def refund(ticket: int) -> str:
            self.paid[ticket] += 1
            await self.step()
            return "Paid"

        async def look_up() -> str:
            await self.step()
            return "Shipped"

        clerk = as_agent(ScriptedClient(otherwise=self.clerk_model), name="clerk", tools=[refund])
        desk = as_agent(ScriptedClient(otherwise=self.model), name="desk", tools=[refund, look_up, clerk.as_tool()])
        self.store = Mortal(self.open_store(), self.step)
        self.host = Host(auth=ApiKeys({"ada": self.caller}), store=self.store)
        self.host.map_agui("/agui", desk)
        self.lifespan = self.host.lifespan()
        await self.lifespan.__aenter__()
        self.client = Client(httpx.AsyncClient(transport=httpx.ASGITransport(self.host)), "http://test/agui")

    async def stop(self):
        await self.lifespan.__aexit__(None, None, None)
        await self.store.aclose()

    async def step(self):
        """A moment at which the fault may strike."""
        self.steps += 1
        if self.fault and self.steps > self.fault[1]:
            self.store.dead = self.fault[0] == "crash"
            if self.fault[0] == "disconnect":
                self.left.set()
        for _ in range(8):  # lets a cancellation arrive
            await asyncio.sleep(0)

    async def reply(self, pieces):
        await self.step()
        if self.fault and self.fault[0] == "model" and self.steps > self.fault[1]:
            return ["Half ", ProviderError("down")]
        return pieces

    async def model(self, request):
        self.prompts.append((request.messages, list(self.paid)))
        arguments = defaultdict(dict, clerk={"task": "Refund"})
        calls = [
            call(name, ticket=next(self.numbers)) if name == "refund" else call(name, **arguments[name])
            for name in request.messages[-1].text.split()
            if name in ("refund", "look_up", "pick", "clerk")
        ]
        return await self.reply(["Right. ", *calls])

    async def clerk_model(self, request):
        self.prompts.append((request.messages, []))
        tickets = [each.arguments for message in request.messages for each in message.tool_calls]
        return await self.reply(f"Tried {tickets}" if tickets else call("refund", ticket=next(self.numbers)))

    async def post(self, body):
        """The events that arrive before the client leaves."""
        incoming, chunks = [{"type": "http.request", "body": json.dumps(body).encode()}], []

        async def receive():
            return incoming.pop() if incoming else await self.left.wait() and {"type": "http.disconnect"}

        async def send(message):
            assert message.get("status", 200) == 200
            chunks.append(message.get("body", b""))

        headers = [(b"authorization", b"Bearer ada"), (b"content-type", b"application/json")]
        await self.host({"type": "http", "method": "POST", "path": "/agui", "headers": headers}, receive, send)
        await asyncio.gather(*self.host.runtime.tasks)
        return [json.loads(line[6:]) for line in b"".join(chunks).splitlines() if line.startswith(b"data: ")]

    def read(self):
        response = self.runner.run(self.client.request("GET", f"/threads/{self.thread}"))
        return {"messages": [], "interrupts": []} if response.status_code == 404 else response.json()

    def send(self, *messages, fault=None, **fields):
        return self.play(self.client.body(*messages, thread=self.thread, tools=[PICK], **fields), fault)

    def play(self, body, fault, *, replayed=False):
        self.fault, self.steps, self.left, self.prompts = fault, 0, asyncio.Event(), []
        events = self.runner.run(self.post(body))
        self.fault, crashed, run = None, self.store.dead, None
        if crashed:
            self.runner.run(self.store.store.save(self.store.abandoned, Changes(), release=True))  # the lease expires
            self.restart()
        elif not self.left.is_set():
            run = Run(events)
            assert run.last["type"] == "RUN_FINISHED" or fault or replayed, run.last
        if not crashed or "resume" in body:  # a run that saved nothing is, rightly, new when it comes again
            self.sent.append(body)
        if run and run.last["type"] == "RUN_FINISHED" and not replayed:
            self.acknowledge(body, run)
        self.seen.update(["crash" if crashed else run.last["type"] if run else "disconnect"])
        self.check()
        return run

    def acknowledge(self, body, run):
        texts = {m["id"]: m["content"] for m in body["messages"][-1:] if m["role"] == "user"}
        for event in run.of("TEXT_MESSAGE_CONTENT") + run.of("TOOL_CALL_RESULT"):
            if "subagentRunId" not in event:
                texts[event["messageId"]] = texts.get(event["messageId"], "") + event.get("delta", event.get("content"))
        self.kept |= texts
        assert self.read()["interrupts"] == run.interrupts

    def check(self):
        assert set(self.paid.values()) <= {1}, "an approved call ran twice"
        assert set(self.paid) <= self.approved, "a call ran without approval"
        for messages, paid in self.prompts:
            check_paired(messages)
            assert all(str(ticket) in str(messages) for ticket in paid), "the model was not told of a refund"
        thread = self.read()
        assert not thread.get("activeRunId"), "the thread is stuck"
        stored = {message["id"]: message.get("content") for message in thread["messages"]}
        assert len(stored) == len(thread["messages"]) and self.kept.items() <= stored.items(), "a turn was lost"

    @rule(wish=WISHES, resend=st.booleans(), fault=FAULTS)
    def turn(self, wish, resend, fault):
        self.send(*self.read()["messages"] * resend, user(str(next(self.numbers)), wish), fault=fault)

    @rule(choice=CHOICES, wish=st.none() | WISHES, fault=FAULTS)
    def regenerate_or_edit(self, choice, wish, fault):
        held = self.read()["messages"]
        if places := [place for place, message in enumerate(held) if message["role"] == "user"]:
            place = places[-1 - choice % len(places)]
            for message in held[place:]:
                self.kept.pop(message["id"], None)
            self.send(*held[:place], user(held[place]["id"], wish or held[place]["content"]), fault=fault)

    @rule(wish=WISHES, verdicts=st.tuples(*[st.sampled_from([True, True, False, None])] * 2), fault=FAULTS)
    def answer(self, wish, verdicts, fault):
        if not self.read()["interrupts"]:
            self.turn(wish, False, None)
        answers = [each for each in zip(self.read()["interrupts"], verdicts, strict=False) if each[1] is not None]
        self.approved |= {interrupt["metadata"]["arguments"]["ticket"] for interrupt, yes in answers if yes}
        if answers:
            self.send(resume=[approve(*each) for each in answers], fault=fault)

    @rule(fault=FAULTS)
    def give_frontend_results(self, fault):
        calls = [each for message in self.read()["messages"] for each in message.get("toolCalls", ())]
        if picks := [each["id"] for each in calls if each["function"]["name"] == "pick"]:
            self.send(*[result(str(next(self.numbers)), id, "red") for id in picks], fault=fault)

    @rule(choice=CHOICES, new_id=st.booleans(), fault=FAULTS)
    def replay(self, choice, new_id, fault):
        if self.sent:
            body = self.sent[-1 - choice % len(self.sent)]
            resumes = "resume" in body
            self.play(body | {"runId": uuid.uuid4().hex} if resumes and new_id else body, fault, replayed=True)
            assert resumes or not self.prompts, "a run id ran twice"

    @rule()
    def restart(self):
        self.runner.run(self.stop())
        self.runner.run(self.start())

    @rule(really=st.sampled_from([False, False, True]))
    def delete(self, really):
        if really and self.read()["messages"]:
            self.runner.run(self.client.request("DELETE", f"/threads/{self.thread}"))
            for body in self.sent[-2:]:
                assert self.runner.run(self.client.post(**body)).status_code == 410
            assert self.read()["messages"] == []
            self.seen.update(deletions=1, refunds=len(self.paid))
            self.new_thread()

    def teardown(self):
        """Whatever came before, the thread still works."""
        try:
            self.seen.update(refunds=len(self.paid))
            while interrupts := self.read()["interrupts"]:
                assert not any(
                    each in interrupts
                    for each in self.send(resume=[approve(each, False) for each in interrupts]).interrupts
                )
            assert self.send(user("last", "chat")).text == "Right. "
        finally:
            self.runner.run(self.stop())
            self.runner.close()


def check_conversations(open_store, *, examples=40, steps=25):
    """Run the machine. `open_store()` gives a new store object on the same data: it is called at each restart."""
    seen = Counter()
    chosen = settings(max_examples=examples, stateful_step_count=steps)
    run_state_machine_as_test(lambda: Conversations(open_store, seen), settings=chosen)
    assert all(seen[each] for each in ("crash", "disconnect", "RUN_ERROR", "refunds", "deletions")), seen
    return seen
