import asyncio
import json
import re
import threading

import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel, field_validator

from roundel import Citation, Event, Message, Reasoning, Response, Session, ToolContext, as_agent, as_chat_client, tool
from roundel.errors import UsageError
from roundel.hosting import Durable
from roundel.middleware import (
    Blocked,
    BudgetError,
    Context,
    ContextProviders,
    Guard,
    Logging,
    Redact,
    TokenBudget,
    ToolHooks,
    guarded,
)
from roundel.testing import ScriptedClient, call
from roundel.workflows import handoff, sequential, workflow
from tests.support.agui import CALLERS, approve, connect, new_host, user
from tests.support.serving import serve

CARD = "4111 1111 1111 1111"
KEY = "k" * 32
ADA = CALLERS["ada"]


def no_dragons(text):
    if "dragon" in text:
        raise Blocked("No dragons.")


def sent_to(client):
    return repr([request.messages for request in client.requests])


def judge_of(word):
    def verdict(request):
        return json.dumps({"allowed": word not in request.messages[-1].text})

    return ScriptedClient(otherwise=verdict)


def passing_on_the_placeholder(name):
    return lambda request: call(name, to={"address": re.search(r"\[email.*?]", sent_to_last(request))[0]})


def sent_to_last(request):
    return " ".join(message.text for message in request.messages)


class Recipient(BaseModel):
    address: str

    @field_validator("address")
    @classmethod
    def has_an_at(cls, address):
        assert "@" in address
        return address


async def test_a_named_tool_gets_the_value_after_an_approval_on_another_worker(tmp_path):
    mailed = []

    @tool(approval=True)
    async def mail(to: Recipient):
        mailed.append(to.address)
        return f"Sent to {to.address}"

    model = ScriptedClient("Noted.", passing_on_the_placeholder("mail"), "Done.")

    def worker():
        host = new_host(store=f"sqlite:///{tmp_path}/store.db")
        redact = Redact("email", reveal_to=["mail"], key=KEY)
        host.map_agui("/agui", as_agent(model, name="desk", tools=[mail]).use(redact))
        return connect(host)

    async with worker() as client:
        await client.run(user("1", "I am lovelace@example.com"))
        paused = await client.run(user("2", "Send the receipt"))
    async with worker() as client:
        done = await client.run(resume=[approve(paused.interrupts[0])])
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (mailed, done.text) == (["lovelace@example.com"], "Done.")
    assert "lovelace" not in sent_to(model) + repr([paused.events, done.events]) + stored.decode("latin-1")


async def test_a_placeholder_means_nothing_in_another_conversation():
    mailed = []

    async def mail(to: Recipient):
        mailed.append(to)

    model = ScriptedClient("Noted.", passing_on_the_placeholder("mail"), "Sorry.")
    agent = as_agent(model, tools=[mail]).use(Redact("email", reveal_to=["mail"], key=KEY))
    first = Session()
    await agent.run("lovelace@example.com", session=first)
    response = await agent.run(first.messages[0].text, session=Session())
    assert mailed == []
    assert "Ask the user for it again" in response.messages[1].tool_results[0].content


async def test_any_other_tool_is_not_run_on_a_placeholder():
    saved = []

    async def save(text: str):
        saved.append(text)

    model = ScriptedClient([call("save", text="[email]"), call("save", text="Gave [email] today")], "Done.")
    response = await as_agent(model, tools=[save]).use(Redact()).run("Go")
    assert saved == ["Gave [email] today"]
    assert "this tool cannot have" in response.messages[1].tool_results[0].content


async def test_events_context_state_and_refusals_are_redacted_in_a_queued_order(tmp_path):
    model = ScriptedClient(call("pay"), otherwise="Fine.")
    agent = as_agent(model, name="desk", tools=[tool(lambda: "Paid.", name="pay", approval=True)])
    retrieved = ContextProviders(lambda request: Context(data=f"On file: {CARD}"))
    host = new_host(
        store=f"sqlite:///{tmp_path}/store.db", durable=Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"])
    )
    host.agent("desk")(lambda: agent.use(Redact(), retrieved))
    host.map_agui("/agui", "desk")
    async with connect(host) as client:
        context = [{"description": "card", "value": CARD}]
        paused = await client.run(user("1", f"Pay by {CARD}"), context=context, state={"card": CARD})
        await client.run(resume=[approve(paused.interrupts[0], False, reason=f"Not {CARD}")])
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run(Event("charged", {"card": CARD}))
        saved = await thread.read()
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (saved.title, saved.state) == ("Pay by [card]", {"card": "[card]"})
    assert Event.of(saved.messages[-2]) == Event("charged", {"card": "[card]"})
    assert "Not [card]" in sent_to(model)
    assert CARD not in sent_to(model) + stored.decode("latin-1")


async def test_what_a_hook_returns_and_an_approved_call_gave_is_redacted():
    async def add_card(ctx, call_next):
        return {"said": await call_next(), "number": 4111111111111111, "phone": "4155552671"}

    pay = tool(lambda: CARD, name="pay", approval=True)
    agent = as_agent(ScriptedClient(call("pay"), "Paid."), tools=[pay]).use(Redact(), ToolHooks(add_card))
    session = Session()
    paused = await agent.run("Pay", session=session)
    response = await agent.run(session=session, resume=[paused.approvals[0].approve()])
    result = json.loads(response.messages[0].tool_results[0].content)
    assert result == {"said": "[card]", "number": "[card]", "phone": "[phone]"}
    assert not re.search("4111 ?1111", session.to_json())


async def test_citations_follow_the_redacted_text_and_changed_reasoning_loses_its_signature():
    text = f"{CARD} is on file."
    cited = Citation("Notes", quote=f"Card: {CARD}", span=(text.index("on file"), len(text)))
    thoughts = [Reasoning(CARD, "scripted", "signed"), Reasoning("Fine.", "scripted", "signed")]
    parts = [*thoughts, *Message("assistant", text).parts]
    model = ScriptedClient(Response([Message("assistant", parts, citations=(cited,))]))
    response = await model.use(Redact()).complete("Which card?")
    [citation] = response.citations
    assert (citation.quote, response.text[slice(*citation.span)]) == ("Card: [card]", "on file.")
    assert response.messages[0].parts[:2] == [Reasoning("[card]"), thoughts[1]]


async def test_half_a_value_is_neither_shown_nor_kept_when_a_run_is_stopped():
    agent = as_agent(ScriptedClient(["It is 4111 1111 1111 ", asyncio.Event()])).use(Redact("card"))
    session, shown = Session(), ""
    async with agent.stream("Which card?", session=session) as stream:
        async for update in stream:
            shown += update.text
            if shown == "It is ":
                break
    assert session.messages[-1].text == "It is "


async def test_middleware_outside_redact_that_answers_by_itself_stores_no_value():
    async def closed(request, emit, call_next):
        return Response.of(f"We are closed. You said: {request.messages[-1].text}")

    session = Session()
    await as_agent(ScriptedClient()).use(closed, Redact()).run(CARD, session=session)
    assert [message.text for message in session.messages] == ["[card]", "We are closed. You said: [card]"]


def broken(text):
    if "dragon" in text:
        raise ValueError(f"Cannot read {text}")
    return text


@pytest.mark.parametrize(
    "guard",
    [
        Guard(input=lambda text: bool(broken(text)), output=lambda text: bool(broken(text))),
        Guard(input=lambda text: "dragon" not in text or "yes", output=lambda text: "dragon" not in text or "yes"),
        Redact(broken),
    ],
)
async def test_a_guard_that_fails_blocks_and_the_thread_goes_on(guard, caplog):
    word = "drag" + "on"
    model, session = ScriptedClient(f"A {word}!", "Hello."), Session()
    agent = as_agent(model).use(guard)
    for text in (f"My {word}", "What flies?"):
        async with agent.stream(text, session=session) as stream:
            shown = "".join([update.text async for update in stream])
        assert shown == "This could not be checked, so it was stopped. Please try again."
    assert (await agent.run("Hi", session=session)).text == "Hello."
    assert "A guard failed" in caplog.text
    assert not re.search(f"(My|A) {word}", session.to_json() + sent_to(model) + caplog.text)


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_judge_sees_redacted_text_once_and_its_calls_are_usage(tmp_path, caplog, is_durable):
    caplog.set_level("INFO", "roundel.calls")
    judge = judge_of("dragon")
    guard = Guard(input=as_agent(judge), output=as_agent(judge), message="No.")
    agent = as_agent(ScriptedClient("A dragon.", "Hello."), name="desk").use(Logging(content=True), guard, Redact())
    durable = Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"]) if is_durable else None
    host = new_host(store=f"sqlite:///{tmp_path}/store.db", durable=durable)
    host.agent("desk")(lambda: agent)
    host.map_agui("/agui", "desk")
    async with connect(host) as client:
        replies = [await client.run(user(text[:2], text)) for text in ("My dragon", "What flies?", f"Hi, {CARD}")]
        [total] = await host.usage.report(tenant="acme")
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert [reply.text for reply in replies] == ["No.", "No.", "Hello."]
    assert (len(judge.requests), total.calls) == (5, 7)
    assert CARD not in sent_to(judge)
    assert "dragon" not in caplog.text + stored.decode("latin-1")


async def test_a_blocked_response_has_all_the_usage():
    agent = as_agent(ScriptedClient("A dragon.")).use(Guard(output=as_agent(judge_of("dragon"))))
    response = await agent.run("What flies?")
    assert (response.text, response.finish_reason, len(response.usages)) == ("I can't help with that.", "refusal", 2)


async def test_blocked_input_in_a_resent_transcript_reaches_no_model_on_any_worker():
    model, judge = ScriptedClient(otherwise="Hello."), judge_of("dragon")
    transcript = []
    for text in ("One", "My dragon", "Two", "Three"):
        transcript.append(Message("user", text))
        worker = model.use(Guard(input=as_agent(judge)))
        transcript += (await worker.complete(transcript)).messages
    assert transcript[-1].text == "Hello."
    assert "dragon" not in sent_to(model)
    before = len(judge.requests)
    await worker.complete([*transcript, Message("user", "Four")])
    assert len(judge.requests) == before + 1


async def test_a_blocked_call_never_runs_and_a_blocked_result_is_withheld():
    ran = []

    async def look(what: str, ctx: ToolContext):
        ran.append(what)
        return "A dragon"

    model = ScriptedClient(call("look", what="up"), call("look", what="dragon"), "Hello.")
    agent, session = as_agent(model, tools=[look]).use(Guard(output=no_dragons)), Session()
    assert (await agent.run("Look", session=session)).text == "No dragons."
    assert (await agent.run("Hi", session=session)).text == "Hello."
    assert ran == ["up"]
    assert "a guard withheld its result" in sent_to(model)
    assert "dragon" not in sent_to(model).replace("No dragons.", "")


async def test_blocked_progress_is_not_shown():
    async def look(ctx: ToolContext):
        ctx.progress("Looking")
        ctx.progress("A dragon")

    agent = as_agent(ScriptedClient(call("look"), "Nothing."), tools=[look]).use(Guard(output=no_dragons))
    async with agent.stream("Look") as stream:
        shown = repr([update async for update in stream])
    assert ("Looking" in shown, "A dragon" in shown, "No dragons." in shown) == (True, False, True)


async def test_blocked_input_leaves_an_approval_open():
    pay = tool(lambda: "Paid.", name="pay", approval=True)
    agent = as_agent(ScriptedClient(call("pay"), "Done."), tools=[pay]).use(Guard(input=no_dragons))
    session = Session()
    await agent.run("Pay", session=session)
    blocked = await agent.run("My dragon", session=session)
    assert (await agent.run(session=session, resume=[blocked.approvals[0].approve()])).text == "Done."


async def test_typed_output_raises_the_guards_words():
    with pytest.raises(Blocked, match="No dragons"):
        await as_agent(ScriptedClient()).use(Guard(input=no_dragons)).run("My dragon", output=int)


async def test_other_code_can_put_text_through_the_runs_guards():
    kept = []

    async def remember(number: int):
        kept.append(await guarded([f"Pays by {CARD}", "Has a dragon"][number]))

    model = ScriptedClient(call("remember", number=0), call("remember", number=1), "Done.")
    response = await as_agent(model, tools=[remember]).use(Redact(), Guard(output=no_dragons)).run("Go")
    assert (kept, response.text) == (["Pays by [card]"], "Done.")


async def answers_the_last(request, emit, call_next):
    if "dragon" in request.messages[-1].text:
        return Response.of("No dragons.")
    return await call_next(request, emit)


async def raises_for_the_last(request, emit, call_next):
    if "dragon" in request.messages[-1].text:
        raise PermissionError
    return await call_next(request, emit)


def as_step(agent):
    @workflow
    async def outer(flow):
        return await flow.step(agent, flow.messages)

    return outer


@pytest.mark.parametrize("middleware", [answers_the_last, raises_for_the_last, Guard(input=no_dragons)])
@pytest.mark.parametrize(
    "position",
    [
        as_step,
        lambda agent: sequential([agent]),
        lambda agent: sequential([handoff([agent])]),
        lambda agent: as_agent(as_chat_client(agent)),
    ],
)
async def test_input_that_an_inner_agents_middleware_stopped_never_reaches_its_model(position, middleware):
    model, session = ScriptedClient(otherwise="Hello."), Session()
    agent = position(as_agent(model, name="desk").use(middleware))
    await agent.run("First", session=session)
    for _ in range(2):
        [stopped] = await asyncio.gather(agent.run("My dragon", session=session), return_exceptions=True)
        assert middleware is raises_for_the_last or stopped.text == "No dragons."
        assert (await agent.run("Next", session=session)).text == "Hello."
    assert "My dragon" not in sent_to(model)
    assert [each.text for each in model.requests[-1].messages if each.role == "user"] == ["First", "Next", "Next"]


def test_a_guard_needs_checks():
    with pytest.raises(UsageError, match="needs a check"):
        Guard()
    with pytest.raises(UsageError, match="a function of the text"):
        Guard(input="dragon")


async def test_a_long_text_is_redacted_while_the_event_loop_goes_on():
    loop_ran = threading.Event()

    def waits_for_the_loop(text):
        if len(text) > 100_000:
            loop.call_soon_threadsafe(loop_ran.set)
            assert loop_ran.wait(30)
        return text

    mailed, loop = [], asyncio.get_running_loop()

    async def mail(to: Recipient):
        mailed.append(to.address)

    model = ScriptedClient(passing_on_the_placeholder("mail"), "Done.")
    agent = as_agent(model, tools=[mail]).use(Redact("email", waits_for_the_loop, reveal_to=["mail"], key=KEY))
    await agent.run("word " * 30_000 + "lovelace@example.com")
    assert mailed == ["lovelace@example.com"]


@pytest.mark.parametrize("stream", [False, True])
async def test_chat_completions_give_the_guards_words_and_redact_a_system_message(stream):
    model = ScriptedClient("A dragon.", f"It is {CARD}.")
    host = new_host()
    host.map_openai("/v1", as_agent(model, name="desk").use(Redact(), Guard(input=no_dragons, output=no_dragons)))
    transcript, said = [{"role": "system", "content": f"They pay by {CARD}."}], []
    async with serve(host) as url, AsyncOpenAI(base_url=f"{url}/v1", api_key="ada") as client:
        for text in ("My dragon", "What flies?", "Which card?"):
            transcript.append({"role": "user", "content": text})
            reply = await client.chat.completions.create(model="desk", messages=transcript, stream=stream)
            if stream:
                said.append("".join([chunk.choices[0].delta.content or "" async for chunk in reply]))
            else:
                said.append(reply.choices[0].message.content)
            transcript.append({"role": "assistant", "content": said[-1]})
    assert said == ["No dragons.", "No dragons.", "It is [card]."]
    assert not re.search(f"My dragon|{CARD}", repr(model.requests))


async def test_a_pattern_that_takes_too_long_blocks(monkeypatch):
    monkeypatch.setattr("roundel.middleware.scanning._PATTERN_SECONDS", 0.01)
    slow = Redact(re.compile(r"(a|aa)+$"))
    for given, answer in [("a" * 60 + "!", "Hello."), ("Hello", "a" * 60 + "!")]:
        async with as_agent(ScriptedClient(answer)).use(slow).stream(given) as stream:
            assert (await stream.response()).text.startswith("This could not be checked")


@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_budget_holds_for_the_judge_and_is_reported_as_itself(side):
    judge = judge_of("dragon")
    guard = Guard(**{side: as_agent(judge)})
    agent = as_agent(ScriptedClient(otherwise="Hello.")).use(TokenBudget(1), guard)
    for _ in range(2):
        with pytest.raises(BudgetError):
            await agent.run("Hi")
    assert len(judge.requests) == (side == "input")
