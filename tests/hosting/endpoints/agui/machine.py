"""A Hypothesis state machine that mistreats conversations. `check_conversations` runs it on any store."""

import asyncio
import itertools
import json
import uuid
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import httpx
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from roundel import Answer, ChatOptions, Event, Message, Response, SessionStore, ToolSpec, as_agent, tool
from roundel.errors import LeaseLostError, ProviderError, RoundelError, StoreError
from roundel.hosting import ApiKeys, Caller, Host
from roundel.middleware import Window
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
VERDICTS = st.tuples(*[st.sampled_from([True, True, False, None])] * 2)
# Room for the tools and a turn or two, so that a run reads only the end of its thread.
WINDOWS = st.sampled_from([None, 250, 400])
# How code asks for a run. "twice" is two calls at once with one run id.
WAYS = st.sampled_from(["run", "start", "twice"])


class Job(NamedTuple):
    """A run that code asks for."""

    run_id: str
    input: Any = None
    resume: tuple = ()


@SessionStore.register
class Mortal:
    """A store as one process sees it. Once that process is `dead`, none of its saves arrives."""

    def __init__(self, store, step, seen):
        self.store, self._step, self._seen, self.dead = store, step, seen, False

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def acquire(self, lease, ttl):
        stored = await self.store.acquire(lease, ttl)
        self._seen["partly read"] += stored.horizon > 0
        return stored

    async def save(self, lease, changes, **options):
        await self._step()
        if self.dead:
            self.abandoned = lease
            error = LeaseLostError if options.get("release") else StoreError  # a last save would be retried for a while
            raise error("The process is dead.")
        await self.store.save(lease, changes, **options)


class Conversations(RuleBasedStateMachine):
    """One caller's thread, replaced by a new one when it is deleted."""

    def __init__(self, open_store, seen):
        super().__init__()
        self.open_store, self.seen, self.runner = open_store, seen, asyncio.Runner()
        self.caller = Caller(user=uuid.uuid4().hex)  # so that examples can share a database
        self.numbers = itertools.count(7_000_000_000)
        self.fault, self.steps, self.left, self.prompts = None, 0, asyncio.Event(), []
        self.window = None
        self.new_thread()
        self.runner.run(self.start())

    @initialize(window=WINDOWS)
    def choose_window(self, window):
        self.window = window
        self.restart()

    def new_thread(self):
        self.thread = str(next(self.numbers))
        self.kept = {}  # texts by message id, from finished runs, that the current branch must have
        self.paid, self.approved, self.sent = Counter(), set(), []
        self.kept_elsewhere = []  # what `kept` was for each branch that was left
        self.views = []  # what the current branch has been, as a tab that stopped listening would hold it
        self.jobs = []
        self.replies = {}  # what each run from code answered, by its id, if it finished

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
        model = ScriptedClient(otherwise=self.model)
        if self.window:
            model = model.use(Window(self.window))
        desk = as_agent(model, name="desk", tools=[refund, look_up, clerk.as_tool()])
        self.store = Mortal(self.open_store(), self.step, self.seen)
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
        self.prompts.append((request.messages, [] if self.window else list(self.paid)))
        self.last_prompt = request.messages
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

    async def ask(self, job, way):
        """The response that code gets, or its error. Code leaves by cancelling."""
        thread = self.host.thread("desk", self.thread, owner=self.caller)
        given = {"run_id": job.run_id, "resume": job.resume, "options": ChatOptions(tools=[ToolSpec(**PICK)])}
        try:
            started = await thread.start(job.input, **given) if way == "start" else None
        except RoundelError as error:
            return error
        if started:
            calls = [asyncio.create_task(started.response())]
        else:
            # A resume that a fault cut short would go on with the second call, in a process that is dead.
            count = 2 if way == "twice" and not self.fault else 1
            calls = [asyncio.create_task(thread.run(job.input, **given)) for _ in range(count)]

        async def leave():
            await self.left.wait()
            if started:
                await started.cancel()
            else:
                calls[0].cancel()

        leaving = asyncio.create_task(leave())
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        leaving.cancel()
        await asyncio.gather(*self.host.runtime.tasks)
        assert all(isinstance(each, Response | RoundelError | asyncio.CancelledError) for each in outcomes), outcomes
        assert gist(outcomes[0]) == gist(outcomes[-1]), "one run id had two outcomes"
        return outcomes[0]

    def read(self):
        response = self.runner.run(self.client.request("GET", f"/threads/{self.thread}"))
        return {"messages": [], "interrupts": []} if response.status_code == 404 else response.json()

    def send(self, *messages, fault=None, **fields):
        return self.play(self.client.body(*messages, thread=self.thread, tools=[PICK], **fields), fault)

    def branches(self):
        response = self.runner.run(self.client.request("GET", f"/threads/{self.thread}/branches"))
        return [] if response.status_code == 404 else response.json()["branches"]

    def leave_branch(self):
        self.kept_elsewhere.append(dict(self.kept))
        self.views = []

    def switch_to(self, branch):
        response = self.runner.run(self.client.request("POST", f"/threads/{self.thread}/branches/{branch['id']}"))
        assert response.status_code == 204, response.text
        return texts_of(self.read())

    def under(self, fault, work):
        """What the work gave, and whether its process died."""
        self.fault, self.steps, self.left, self.prompts = fault, 0, asyncio.Event(), []
        self.last_prompt = None
        outcome = self.runner.run(work)
        self.fault, crashed = None, self.store.dead
        if crashed:
            self.runner.run(self.store.store.save(self.store.abandoned, Changes(), release=True))  # the lease expires
            self.restart()
        return outcome, crashed

    def play(self, body, fault, *, replayed=False):
        events, crashed = self.under(fault, self.post(body))
        run = None
        if not crashed and not self.left.is_set():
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
        thread = self.read()
        assert thread["interrupts"] == run.interrupts
        self.check_prompt(thread)

    def play_from_code(self, job, way, fault):
        reply, crashed = self.under(fault, self.ask(job, way))
        assert isinstance(reply, Response) or fault, reply
        if not crashed or job.resume:
            self.jobs.append(job)
        if isinstance(reply, Response):
            self.replies[job.run_id] = gist(reply)
            self.kept |= {each.id: each.text for each in reply.messages if each.role == "assistant" and each.text}
            thread = self.read()
            if isinstance(job.input, Event):
                content = {"name": job.input.name, "data": job.input.data}
                [stored] = [message for message in thread["messages"] if message.get("content") == content]
                assert stored["role"] == "activity"
                self.kept[stored["id"]] = content
                self.seen.update(["events"])
            elif job.input:
                self.kept[job.input.id] = job.input.text
            assert [each["id"] for each in thread["interrupts"]] == [each.id for each in reply.approvals]
            self.check_prompt(thread)
        self.seen.update(["finished from code" if isinstance(reply, Response) else "broken from code"])
        self.check()

    def check_prompt(self, thread):
        """The model was sent the turns of this branch: all of them, or under a window the last ones."""
        if self.last_prompt:
            turns = [message["id"] for message in thread["messages"] if message["role"] in ("user", "activity")]
            asked = [message for message in self.last_prompt if message.role == "user"]
            sent = [each.id for each in asked if each.id in turns or each.id.isdigit() or each.event]  # not notes
            assert sent == (turns[-len(sent) :] if self.window else turns), "the model was sent other turns"

    def check(self):
        assert set(self.paid.values()) <= {1}, "an approved call ran twice"
        assert set(self.paid) <= self.approved, "a call ran without approval"
        for messages, paid in self.prompts:
            check_paired(messages)
            assert all(str(ticket) in str(messages) for ticket in paid), "the model was not told of a refund"
        thread = self.read()
        assert not thread.get("activeRunId"), "the thread is stuck"
        stored = texts_of(thread)
        assert len(stored) == len(thread["messages"]), "a message was stored twice"
        assert self.kept.items() <= stored.items(), "a turn was lost"
        self.views.append(thread["messages"])

    @rule(wish=WISHES, resend=st.booleans(), fault=FAULTS)
    def turn(self, wish, resend, fault):
        self.send(*self.read()["messages"] * resend, user(str(next(self.numbers)), wish), fault=fault)

    @rule(wish=WISHES, as_event=st.booleans(), way=WAYS, fault=FAULTS)
    def turn_from_code(self, wish, as_event, way, fault):
        number = str(next(self.numbers))
        given = Event("wish", f"{number} {wish} .") if as_event else Message("user", wish, id=number)
        self.play_from_code(Job(number, given), way, fault)

    @rule(choice=CHOICES, wish=WISHES, fault=FAULTS)
    def turn_from_a_tab_that_is_behind(self, choice, wish, fault):
        held = self.read()["messages"]
        if views := [view for view in self.views if 0 < len(view) < len(held)]:
            run = self.send(*views[choice % len(views)], user(str(next(self.numbers)), wish), fault=fault)
            if run:
                shown = {each["id"] for snapshot in run.of("MESSAGES_SNAPSHOT") for each in snapshot["messages"]}
                assert shown >= {message["id"] for message in held}, "the tab was not brought up to date"
                self.seen.update(["tabs behind"])

    @rule(choice=CHOICES)
    def switch_branch(self, choice):
        if others := [branch for branch in self.branches() if not branch["current"]]:
            branch = others[choice % len(others)]
            self.leave_branch()
            self.kept = self.switch_to(branch)
            assert branch["firstMessageId"] in (None, *self.kept), "the thread is on another branch"
            self.seen.update(["switches"])
            self.check()

    @rule(choice=CHOICES, wish=st.none() | WISHES, fault=FAULTS)
    def regenerate_or_edit(self, choice, wish, fault):
        held = self.read()["messages"]
        if places := [place for place, message in enumerate(held) if message["role"] == "user"]:
            place = places[-1 - choice % len(places)]
            self.leave_branch()
            for message in held[place:]:
                self.kept.pop(message["id"], None)
            self.send(*held[:place], user(held[place]["id"], wish or held[place]["content"]), fault=fault)

    @rule(wish=WISHES, verdicts=VERDICTS, way=st.none() | WAYS, fault=FAULTS)
    def answer(self, wish, verdicts, way, fault):
        if not self.read()["interrupts"]:
            self.turn(wish, False, None)
        answers = [each for each in zip(self.read()["interrupts"], verdicts, strict=False) if each[1] is not None]
        self.approved |= {interrupt["metadata"]["arguments"]["ticket"] for interrupt, yes in answers if yes}
        if answers and way:
            resume = tuple(Answer(interrupt["id"], yes) for interrupt, yes in answers)
            self.play_from_code(Job(str(next(self.numbers)), resume=resume), way, fault)
        elif answers:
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

    @rule(choice=CHOICES, way=WAYS)
    def replay_from_code(self, choice, way):
        """Also with the id of a run that came through AG-UI."""
        jobs = [Job(body["runId"], "refund") for body in self.sent[-2:] if "resume" not in body] + self.jobs
        if jobs:
            job = jobs[-1 - choice % len(jobs)]
            before = self.read()
            reply, _ = self.under(None, self.ask(job, way))
            if job.run_id in self.replies:
                assert gist(reply) == self.replies[job.run_id], "one run id had two outcomes"
            if job.run_id in self.replies or not job.resume:  # only a resume that did not finish goes on
                assert not self.prompts, "a run id ran twice"
                assert self.read() == before, "a repeated run id changed the thread"
            self.seen.update(["replays from code"])
            self.check()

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
            branches = [self.switch_to(branch) for branch in self.branches()]
            for kept in self.kept_elsewhere:
                assert any(kept.items() <= branch.items() for branch in branches), "a branch was lost"
        finally:
            self.runner.run(self.stop())
            self.runner.close()


def texts_of(thread):
    return {message["id"]: message.get("content") for message in thread["messages"]}


def gist(outcome):
    """What two callers with one run id must agree on."""
    if not isinstance(outcome, Response):
        return None
    said = [(message.id, message.text) for message in outcome.messages if message.role == "assistant"]
    return said, [approval.id for approval in outcome.approvals]


def check_conversations(open_store, *, examples=40, steps=25):
    """Run the machine. `open_store()` gives a new store object on the same data: it is called at each restart."""
    seen = Counter()
    chosen = settings(max_examples=examples, stateful_step_count=steps)
    run_state_machine_as_test(lambda: Conversations(open_store, seen), settings=chosen)
    expected = ("crash", "disconnect", "RUN_ERROR", "refunds", "deletions", "switches", "tabs behind", "partly read")
    from_code = ("finished from code", "broken from code", "replays from code", "events")
    assert all(seen[each] for each in (*expected, *from_code)), seen
    return seen
