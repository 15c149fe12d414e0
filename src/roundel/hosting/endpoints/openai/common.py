"""What the two APIs do alike: find the agent, hand it the options, and answer in OpenAI's shapes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec import json
from starlette.responses import Response

from roundel.agents.agent import Agent
from roundel.agents.chat_agent import ChatAgent
from roundel.chat.options import ChatOptions
from roundel.chat.updates import Notice
from roundel.errors import RequestError
from roundel.hosting.failures import Failure, json_response
from roundel.hosting.gate import Visit
from roundel.hosting.runs import Run, failed
from roundel.protocols.openai.server import Admit, Json, ParameterError, ending_error, error_object, unsupported
from roundel.sessions.history import Ending

_decoder = json.Decoder(dict[str, Any])


async def read_object(visit: Visit, messages: str) -> Json:
    """The body, within the limits. `messages` names its list of messages."""
    body = await visit.read_json(_decoder)
    counts = [len(body[name]) if isinstance(body.get(name), list) else 0 for name in (messages, "tools")]
    visit.gate.limits.check_counts(messages=counts[0], tools=counts[1])
    return body


async def choose(visit: Visit, model: str | None) -> None:
    """Select the agent. A selector finds the model's name in `request.state.model`, on every route."""
    if model is not None:
        visit.gate.limits.check_id("model", model)
    elif visit.mapping.target is None and visit.mapping.select is None:
        raise ParameterError("model", "It is required, and names the agent.")
    visit.request.state.model = model
    await visit.choose(model)


def model_name(visit: Visit) -> str:
    """The chosen agent's name as a model. An unnamed one is kept under a path, which would make a poor name."""
    return "agent" if visit.choice.identity.startswith("/") else visit.choice.identity


def check_options(agent: Agent, options: ChatOptions, parameter: Callable[[str], str]) -> ChatAgent | None:
    """The agent's `ChatAgent`. Without one only `response_format` reaches it, so any other option is refused."""
    chat = agent.get_service(ChatAgent)
    if chat is None and (lost := [name for name in options.given() if name != "response_format"]):
        raise unsupported(parameter(lost[0]), "It is not a chat agent, so leave this out.")
    return chat


def streams_text(chat: ChatAgent | None, options: ChatOptions) -> bool:
    """Whether text may be sent as it comes. Words before one of the agent's own calls would spoil a JSON answer."""
    if options.response_format is None:
        return True
    return chat is not None and not chat.options.tools and chat.client.get_service(Agent) is None


def admitter(visit: Visit, notices: list[Notice]) -> Admit:
    """Holds a caller's attachments to the host's media policy."""
    return partial(visit.gate.media.admit, isolation=visit.isolation, notices=notices)


def write_notices(notices: list[Notice]) -> Json:
    """The format has no place for warnings, so they get a field of our own."""
    return {"roundel_notices": [{"code": each.code, "message": each.message} for each in notices]} if notices else {}


def refuse_pause(run: Run, ending: Ending) -> Ending:
    """Fails a run that waits for an answer which this caller has no way to give."""
    approvals = run.response.approvals if run.response and ending.status == "finished" else ()
    if any(approval.schema is not None for approval in approvals):
        message = "The agent asked a person for input, which this API cannot carry. Use AG-UI."
        return failed(RequestError(400, "input_required", message))
    if approvals and run.store is None:
        what = f"The call to {approvals[0].call.name}" if approvals[0].call else "The next step"
        message = f"{what} needs approval, so it was not run. Use the Responses API with store=true, or AG-UI."
        return failed(RequestError(400, "approval_required", message))
    return ending


@contextmanager
def cancelled_on_disconnect(visit: Visit, run: Run) -> Iterator[None]:
    """Around a run that answers only at its end."""
    watcher = visit.cancel_on_disconnect(run)
    try:
        yield
    finally:
        watcher.cancel()


def refusal(failure: Failure, param: str | None = None) -> Response:
    """The answer to a request that never ran. The SDKs show `x-request-id` as the error's `request_id`."""
    error = error_object(failure.status, failure.code, failure.message, param)
    return json_response({"error": error}, failure.status, failure.headers | {"x-request-id": failure.id})


def run_failure(ending: Ending) -> Response:
    """The answer to a run that failed. The SDKs would retry a 5xx unasked, and so run the agent's tools again."""
    status, error = ending_error(ending)
    return json_response({"error": error}, status, {"x-should-retry": "false"})
