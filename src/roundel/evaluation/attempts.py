"""Asks a target one case."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from msgspec import Struct

from roundel._util import resolved, thread_pool
from roundel.agents.adapter import AgentClient
from roundel.agents.agent import Agent
from roundel.agents.chat_agent import as_agent
from roundel.chat.client import AGENT_PROVIDER, ChatClient, DelegatingChatClient
from roundel.chat.exchange import Request, Response
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Message, ToolCall, ToolResult
from roundel.content.usage import Usage
from roundel.errors import UsageError
from roundel.evaluation.cases import Case, as_text
from roundel.evaluation.errors import EvaluationError
from roundel.evaluation.hosted import HostedTarget
from roundel.evaluation.recorder import ToolRecorder
from roundel.sessions.session import Session

Target: TypeAlias = Agent | ChatClient | Callable[[Any], Any]
Approve: TypeAlias = bool | Callable[[Approval], bool | Answer | Awaitable[bool | Answer]] | None

_MOST_PAUSES = 40
# The loop's default pool has only a few threads, which would cap `concurrency` unseen. These start on demand.
_threads = thread_pool(1024, "roundel-eval")


class Hosted(Struct, frozen=True):
    """A target that a host runs."""

    agent: HostedTarget


class Attempt(Struct, frozen=True):
    """What a target answered. `value` is what a function returned, and otherwise the same as `text`.

    `messages` are the target's own. `work` has those with calls or results, also from subagents and workflows' steps.
    """

    case: Case
    text: str
    value: Any
    messages: Sequence[Message] = ()
    usage: Usage = Usage()
    work: Sequence[Message] = ()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Every call that was asked for, at any depth, whether or not it ran."""
        return [call for message in self.work or self.messages for call in message.tool_calls]

    @property
    def tool_results(self) -> list[ToolResult]:
        """Every result that a model was given, at any depth."""
        return [result for message in self.work or self.messages for result in message.tool_results]


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function. A sync one runs on a thread, since it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    work = partial(contextvars.copy_context().run, _without_stop_iteration, partial(function, *args, **kwargs))
    return await resolved(await asyncio.get_running_loop().run_in_executor(_threads, work))


def _without_stop_iteration(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise EvaluationError("The function raised StopIteration.") from error


def refuse_shared_session(client: object) -> None:
    """Raise for a client that is bound to a session, since cases must not see each other."""
    while isinstance(client, DelegatingChatClient):
        client = client.inner
    if isinstance(client, AgentClient) and client.session is not None:
        raise UsageError("This client is bound to a session, so each case would see the others. Leave the session out.")


async def attempt(target: Target | Hosted, case: Case, approve: Approve) -> Attempt:
    """Ask once, in a conversation of its own."""
    if isinstance(target, Agent | ChatClient | Hosted):
        return await _converse(target, case, approve)
    response = await call_function(target, case.input)
    if response is None:
        raise EvaluationError("The target returned None.")
    if inspect.isgenerator(response) or inspect.isasyncgen(response):
        raise EvaluationError("The target returned a generator. Return the whole answer.")
    if not isinstance(response, Response):
        return Attempt(case, as_text(response), response)
    if response.approvals:
        raise EvaluationError("The target returned a run that is paused for approval. Resume it in the function.")
    return _answered(case, response)


def _answered(case: Case, response: Response[Any], work: Sequence[Message] = ()) -> Attempt:
    value = response.text if response.value is None else response.value
    return Attempt(case, response.text, value, response.messages, response.usage, work)


def _input_messages(given: Any) -> list[Message]:
    items = given if isinstance(given, list | tuple) else [given]
    if not items or not all(map(_is_message, items)):
        return [Message("user", as_text(given))]
    return [_as_message(item) for item in items]


def _is_message(given: object) -> bool:
    return isinstance(given, Message) or (isinstance(given, Mapping) and "role" in given and "content" in given)


def _as_message(given: Message | Mapping[str, Any]) -> Message:
    """Raises for a message that cannot be sent as written, since the model would be scored on another question."""
    if isinstance(given, Message):
        return given
    content = given["content"]
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    if content is None or isinstance(content, list) or given.get("tool_calls") or given["role"] == "tool":
        raise EvaluationError("A {role, content} message holds only text. For media or calls, give Message objects.")
    return Message(given["role"], as_text(content))


async def _converse(target: Agent | ChatClient | Hosted, case: Case, approve: Approve) -> Attempt:
    """Run the target, and resume it after each pause for approval until it has answered."""
    if approve is not None and isinstance(target, ChatClient) and target.info.provider == AGENT_PROVIDER:
        target = as_agent(target)  # a stateless agent can be resumed only from an outer agent's session
    asked = _input_messages(case.input)
    session = Session()
    recorder = ToolRecorder()
    messages: list[Message] = []
    usages: list[Usage] = []
    answers: list[Answer] = []
    response: Response[Any]
    for _ in range(_MOST_PAUSES + 1):
        new = [] if answers else asked
        if isinstance(target, Hosted):
            response = await target.agent.run(Request(new, session=session, resume=answers), recorder)
        elif isinstance(target, Agent):
            response = await target.use(recorder).run(new, session=session, resume=answers)
        else:
            client = target.use(recorder) if target.info.provider == AGENT_PROVIDER else target
            response = await client.complete([*asked, *messages], resume=answers)
        messages += response.messages
        usages += response.usages
        for message in response.messages:
            recorder.add(message)
        if not response.approvals:
            return _answered(case, response.replace(messages=messages, usages=usages), recorder.messages)
        answers = [await _answer(approval, approve) for approval in response.approvals]
    raise EvaluationError(f"The target paused for approval {_MOST_PAUSES} times without finishing.")


async def _answer(approval: Approval, approve: Approve) -> Answer:
    """What `approve` says to this approval."""
    if approve is None:
        what = approval.call.name if approval.call else repr(approval.message)
        raise EvaluationError(
            f"The target paused for approval of {what}. Say what to answer with approve= (--approve or --refuse)."
        )
    verdict = await resolved(approve(approval)) if callable(approve) else approve
    if isinstance(verdict, Answer):
        return verdict
    if verdict is True:
        return approval.approve()
    return approval.refuse()
