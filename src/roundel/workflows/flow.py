"""What a workflow's function is given: its input, and the ways to take a step."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeAlias, overload

from msgspec import json
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from typing_extensions import TypeForm, TypeVar

from roundel.agents.agent import Agent
from roundel.agents.direct import RefusedError, call_directly, named_arguments
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.output import describe_problems, respond_typed
from roundel.chat.spans import traced
from roundel.chat.updates import Emit, StepFinished, StepStarted, discard
from roundel.content.approvals import check_approver
from roundel.content.messages import Message, Messages, to_messages
from roundel.content.usage import Usage
from roundel.errors import ToolError, UsageError
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.tool import FunctionTool, Tool
from roundel.workflows.agent_steps import AgentSteps, require_answer
from roundel.workflows.conversation import Conversation
from roundel.workflows.data import (
    Codec,
    arguments_digest,
    as_json_arguments,
    codec_for,
    describe_loss,
    digest,
    own_copy,
    result_codec,
    underlying,
)
from roundel.workflows.errors import CheckpointError
from roundel.workflows.execution import Checkpoints
from roundel.workflows.parameters import refuse_host_parameters
from roundel.workflows.questions import answer_to, new_question, pause_for
from roundel.workflows.shield import Shield
from roundel.workflows.values import GENERATED_ID, SCALARS

T = TypeVar("T")
Reply = TypeVar("Reply", default=str)
P = ParamSpec("P")
_Send: TypeAlias = Callable[[Agent, Request], Awaitable[Response[Any]]]
_OUTPUT_RETRIES = 2

STEPS = Slot("steps", Session, Lasts.TURN)
"""The sessions in which steps that can pause keep their work."""


class Flow:
    """One call of a workflow's function. That function runs again from the top each time the workflow resumes.

    `messages` is the conversation so far, and `input` the part of it that this call answers. `options` are the
    current run's. Steps that can pause keep their work in children of `request.session`.
    """

    def __init__(
        self,
        conversation: Conversation,
        input: Sequence[Message],
        checkpoints: Checkpoints,
        request: Request,
        emit: Emit,
        usages: list[Usage],
        sync_timeout: float | None,
    ) -> None:
        self.messages = list(conversation.seen)
        self.input = list(input)
        self.options = request.options
        self._checkpoints = checkpoints
        self._request = request
        self._emit = emit
        self._usages = usages
        self._agents = AgentSteps(conversation, request, emit, usages)
        self._conversation = conversation
        self._sync_timeout = sync_timeout
        self._lasting_ids = {message.id for message in self.messages}

    @property
    def text(self) -> str:
        """The text of `input`."""
        return "\n\n".join(message.text for message in self.input)

    @overload
    async def step(self, agent: Agent, messages: Messages, /, *, options: ChatOptions | None = None) -> str: ...
    @overload
    async def step(
        self, agent: Agent, messages: Messages, /, *, output: TypeForm[T], options: ChatOptions | None = None
    ) -> T: ...
    @overload
    async def step(self, tool: Tool, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    async def step(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def step(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def step(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an agent, a tool or a function, unless this step has finished before. Raises `StepError` if it fails.

        An agent gives its text, or a value of the type `output`. A function's result is stored as JSON and read as
        its return annotation, the first time too. A step cut off by a crash runs again, unless it is a gated tool.
        """
        if isinstance(target, Agent):
            return await self._agent_step(target, *args, **kwargs)
        if isinstance(target, Tool):
            return await self._tool_step(target, args, kwargs)
        if not callable(target):
            raise UsageError(f"A step is an agent, a tool or a function, not {target!r}. Write step(f, x), not f(x).")
        return await self._function_step(target, args, kwargs)

    async def reply(self, agent: Agent, messages: Messages, *, options: ChatOptions | None = None) -> Message:
        """An agent's step that gives a message: its text, its name, and its calls to tools that were only declared.

        Unlike `step`, it also gives a reply that was cut off or refused, which `cut_short` then says.
        """
        return await self._reply(agent, messages, options, self._agents.send)

    async def speak(self, agent: Agent, messages: Messages, *, options: ChatOptions | None = None) -> Message:
        """Like `reply`, but the agent's text, calls and results stream and are stored as the workflow's own.

        Calls to tools that `options` only declares are left out of those. Return the reply to make it the answer.
        """
        reply = await self._reply(agent, messages, options, self._agents.send_aloud)
        self._conversation.replies.append(reply)
        return reply

    async def _reply(self, agent: Agent, messages: Messages, options: ChatOptions | None, send: _Send) -> Message:
        given = to_messages(messages)

        async def call(key: str) -> Message:
            request = self._agents.first_request(agent, given, options, self._workspace(key))
            return self._agents.as_reply(agent, await send(agent, request))

        name = agent.name or "agent"
        reply: Message = await self._step(name, digest(name, _as_inputs(given)), codec_for(Message), call)
        return reply

    async def confirm(self, message: str, *, approver: str | None = None, expires_in: float | None = None) -> bool:
        """Pause for a yes or no, from the user or from somebody with the scope `approver`. One that expires is a no."""
        check_approver(approver)

        async def call(key: str) -> bool:
            question = new_question(message, None, approver, expires_in)
            return answer_to(question, self._workspace(key)).approved is True

        return bool(await self._step("confirm", digest("confirm", message), codec_for(bool), call))

    async def ask(
        self,
        message: str,
        kind: TypeForm[Reply] = str,  # type: ignore[assignment]
        *,
        approver: str | None = None,
        expires_in: float | None = None,
    ) -> Reply:
        """Pause for a value from a person, and ask again while it is not a valid `kind`.

        Raises `StepRefusedError` if they decline, or the question expires.
        """
        check_approver(approver)

        async def call(key: str) -> Reply:
            adapter: TypeAdapter[Reply] = TypeAdapter(kind)
            schema = adapter.json_schema()
            session = self._workspace(key)
            answer = answer_to(new_question(message, schema, approver, expires_in), session)
            if not answer.approved:
                raise RefusedError(answer.reason or "The question was declined.")
            try:
                return adapter.validate_json(json.encode(answer.value, enc_hook=to_jsonable_python))
            except ValidationError as error:
                again = f"{message}\n\nThat answer is not valid: {describe_problems(error)}"
                raise pause_for(new_question(again, schema, approver, expires_in), session) from None

        value: Reply = await self._step("ask", digest("ask", message), codec_for(kind), call)  # type: ignore[arg-type]
        return value

    async def _step(
        self, name: str, inputs: str, codec: Codec, call: Callable[[str], Awaitable[Any]], shield: Shield | None = None
    ) -> Any:
        """The step's result, from the checkpoint or else from `call`, which is given the step's key."""
        emit = self._emit
        fresh = None  # the result in a tuple, if the step ran just now and so need not be decoded again

        async def work(key: str) -> bytes:
            nonlocal fresh
            if emit is not discard:
                emit(StepStarted(name))
            try:
                with traced("step", name):
                    value = await call(key)
            finally:
                if emit is not discard:
                    emit(StepFinished(name))
            data, restored = codec.store(value)
            fresh = (restored,)
            return data

        data = await self._checkpoints.step(name, inputs, work, shield)
        self._lasting_ids.update(GENERATED_ID.findall(data.decode()))
        try:
            (result,) = fresh or codec.decode(data)
        except ValueError as error:
            raise CheckpointError(f"the saved result of step '{name}' is not of the type it returns now") from error
        return result

    def _workspace(self, key: str) -> Session:
        assert self._request.session
        return self._request.session.child_in(STEPS[key])

    async def _function_step(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = underlying(target)
        name = function.__name__
        refuse_host_parameters(target, len(args), kwargs)
        inputs = arguments_digest(name, (args, kwargs), self._lasting_ids)
        shield = None if inspect.iscoroutinefunction(function) else Shield()

        async def call(key: str) -> Any:
            own_args = args
            own_kwargs = kwargs
            if not SCALARS.issuperset(map(type, (*args, *kwargs.values()))):  # a step cannot change a scalar
                own_args, own_kwargs = own_copy(name, (args, kwargs), self.messages)
            if shield is None:
                value = await target(*own_args, **own_kwargs)
            else:
                value = await shield.call_function(partial(target, *own_args, **own_kwargs), self._sync_timeout)
            if value is None and arguments_digest(name, (own_args, own_kwargs), self._lasting_ids) != inputs:
                raise UsageError("It changed an argument, which its caller never sees. Return the new value.")
            return value

        return await self._step(name, inputs, result_codec(function), call, shield)

    async def _agent_step(
        self, agent: Agent, messages: Messages, *, output: Any = None, options: ChatOptions | None = None
    ) -> Any:
        if output is None:
            reply = await self._reply(agent, messages, options, self._agents.send_for_answer)
            return reply.text
        given = to_messages(messages)

        async def call(key: str) -> Any:
            request = self._agents.first_request(agent, given, options, self._workspace(key))
            response = await respond_typed(partial(self._agents.send, agent), request, output, _OUTPUT_RETRIES)
            require_answer(agent, response)
            return response.value

        name = agent.name or "agent"
        return await self._step(name, digest(name, _as_inputs(given)), codec_for(output), call)

    async def _tool_step(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = named_arguments(tool, args, kwargs)
        arguments = as_json_arguments(tool.name, given)
        codec = result_codec(underlying(tool.function)) if isinstance(tool, FunctionTool) else codec_for(Any)
        request = self._request
        shield = Shield() if _runs_on_a_thread(tool) else None
        if shield:
            request = request.replace(hooks=(*request.hooks, shield.call_tool))

        def check_result(value: Any, plain: Any) -> None:
            data = json.encode([plain])
            with suppress(ValueError):  # it does not fit its annotation, which `call` reports
                (restored,) = codec.decode(data)
                problem = describe_loss(value, restored, data, "result")
                if problem:
                    raise ToolError(problem)

        async def call(key: str) -> Any:
            _check_arguments(tool, given, arguments)
            session = self._workspace(key)
            value = await call_directly(
                tool, arguments, session, request, self._emit, self._usages, retry=True, check=check_result
            )
            return codec.decode(json.encode([value]))[0]

        return await self._step(tool.name, digest(tool.name, arguments), codec, call, shield)


def _as_inputs(messages: Sequence[Message]) -> object:
    """Messages without their ids, which are random, and without notes that are only for the model."""
    return [(message.role, message.parts) for message in messages if message.audience != "model"]


def _runs_on_a_thread(tool: Tool) -> bool:
    if not isinstance(tool, FunctionTool):
        return False
    function = underlying(tool.function)
    return not inspect.iscoroutinefunction(function) and not inspect.iscoroutinefunction(inspect.unwrap(function))


def _check_arguments(tool: Tool, given: dict[str, Any], sent: dict[str, Any]) -> None:
    """A tool gets its arguments by way of JSON. Refuses those that would arrive changed."""
    try:
        received = tool.validate(sent)
    except Exception:  # the call itself reports that
        return
    for name in given.keys() & received.keys():
        problem = describe_loss(given[name], received[name], json.encode(sent[name]), f"argument '{name}'")
        if problem:
            raise UsageError(problem)
