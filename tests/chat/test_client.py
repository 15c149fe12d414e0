import asyncio
import contextvars

import pytest

from roundel import (
    ChatClient,
    ChatOptions,
    DelegatingChatClient,
    Media,
    Message,
    Reasoning,
    Response,
    Text,
    Usage,
)
from roundel.errors import ProviderError, UsageError
from roundel.testing import ScriptedClient, call


class Echo(ChatClient):
    closed = False

    async def respond(self, request, emit):
        return Response.of("|".join(f"{message.role}:{message.text}" for message in request.messages))

    async def aclose(self):
        self.closed = True


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("Hi", "user:Hi"),
        (Message("system", "Be brief"), "system:Be brief"),
        (["a", Message("assistant", "b"), "c"], "user:a|assistant:b|user:c"),
        (iter("ab"), "user:a|user:b"),
    ],
)
async def test_a_string_is_one_user_message(given, seen):
    assert (await Echo().complete(given)).text == seen


@pytest.mark.parametrize("given", [5, b"Hi", {"role": "user", "content": "Hi"}, [{"role": "user"}], [None]])
async def test_what_is_not_a_message_is_refused(given):
    with pytest.raises(UsageError, match="a str, a Message or an Event"):
        await Echo().complete(given)


@pytest.mark.parametrize(
    "given", [Message("User", "Hi"), Message("Hi", "user"), Message("user", None), Message("user", ["See", "this"])]
)
async def test_a_message_that_could_not_be_stored_and_read_back_is_refused(given):
    with pytest.raises(UsageError, match=r"role|content"):
        await Echo().complete(given)


def test_a_messages_text_leaves_out_its_other_parts():
    message = Message("assistant", [Reasoning("Hm"), Text("a"), Media("image", url="u"), Text("b"), call("f", x=1)])
    assert (message.text, [each.arguments for each in message.tool_calls]) == ("ab", [{"x": 1}])
    assert list(Message("user", "Hi").parts) == [Text("Hi")]


def test_merged_options_keep_zero_and_false_and_join_the_extras():
    defaults = ChatOptions(temperature=1, parallel_tool_calls=True, seed=1, stop="END", extra_body={"a": 1, "b": 1})
    merged = defaults.merge(ChatOptions(temperature=0, parallel_tool_calls=False, extra_body={"b": 2}))
    assert merged == ChatOptions(
        temperature=0, parallel_tool_calls=False, seed=1, stop=("END",), extra_body={"a": 1, "b": 2}
    )
    assert defaults.extra_body == {"a": 1, "b": 1}


def test_usage_adds_up_and_names_a_model_only_if_there_was_one():
    usage = Response(usages=[Usage(1, 2, provider="p", model="a"), Usage(10, 20, 5, provider="p", model="b")]).usage
    assert (usage, usage.total_tokens) == (Usage(11, 22, 5, provider="p"), 33)


async def test_a_client_hands_calls_back_and_never_runs_them():
    ran = []
    reply = await ScriptedClient(call("append", x=1)).complete("Go", options=ChatOptions(tools=[ran.append]))
    assert ([(each.name, each.arguments) for each in reply.tool_calls], ran) == ([("append", {"x": 1})], [])


async def test_wrappers_forward_calls_services_and_closing():
    order = []

    def noting(name):
        async def middleware(request, emit, call_next):
            order.append(name)
            return await call_next(request, emit)

        return middleware

    async with DelegatingChatClient(inner := Echo()).use(noting("outer"), noting("inner")) as client:
        await inner.complete("Hi")
        assert (await client.complete("Hi")).text == "user:Hi"
        assert (client.get_service(Echo), client.get_service(int), client.info) == (inner, None, inner.info)
    assert (order, inner.closed) == (["outer", "inner"], True)


def test_complete_sync_works_twice():
    assert [Echo().complete_sync(text).text for text in "ab"] == ["user:a", "user:b"]


async def test_updates_arrive_while_the_model_is_still_writing():
    go_on = asyncio.Event()
    async with ScriptedClient([Reasoning("Hm"), "One ", go_on, "two"]).stream("Hi") as updates:
        assert [(await anext(updates)).text for _ in range(2)] == ["", "One "]
        go_on.set()
        assert "".join([update.text async for update in updates]) == "two"
        assert (await updates.response()).text == "One two"


async def test_a_failure_is_raised_after_the_updates_before_it():
    seen = []
    with pytest.raises(ProviderError, match="Down"):
        async with ScriptedClient(["One two", ProviderError("Down")]).stream("Hi") as updates:
            async for update in updates:
                seen.append(update.text)
    assert seen == ["One ", "two"]


@pytest.mark.parametrize("leave", ["break", "raise", "cancel", "cancel twice"])
async def test_a_run_is_cleaned_up_before_its_stream_is_left(leave):
    events, reading, cleaning = [], asyncio.Event(), asyncio.Event()

    async def slow_to_close(request, emit, call_next):
        try:
            return await call_next(request, emit)
        finally:
            cleaning.set()
            await asyncio.sleep(0.02)
            events.append("cleaned")

    async def read():
        try:
            async with ScriptedClient(["One", asyncio.Event()]).use(slow_to_close).stream("Hi") as updates:
                async for _ in updates:
                    reading.set()
                    if leave == "break":
                        break
                    if leave == "raise":
                        raise KeyError
        finally:
            events.append("left")

    task = asyncio.create_task(read())
    for moment in {"cancel": [reading], "cancel twice": [reading, cleaning]}.get(leave, []):
        await moment.wait()
        task.cancel()
    [outcome] = await asyncio.gather(task, return_exceptions=True)
    assert events == ["cleaned", "left"]
    assert type(outcome) is {"break": type(None), "raise": KeyError}.get(leave, asyncio.CancelledError)


async def test_a_runs_context_variables_do_not_leak_to_the_reader():
    tenant = contextvars.ContextVar("tenant", default="reader")

    async def setting(request, emit, call_next):
        tenant.set("run")
        return await call_next(request, emit)

    async with Echo().use(setting).stream("Hi") as updates:
        assert {tenant.get() async for _ in updates} == {"reader"}


async def test_a_stream_must_be_entered_and_only_once():
    stream = Echo().stream("Hi")
    with pytest.raises(UsageError, match="async with"):
        await anext(stream)
    async with stream:
        with pytest.raises(UsageError, match="once"):
            await stream.__aenter__()
