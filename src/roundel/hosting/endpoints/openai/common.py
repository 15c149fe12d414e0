"""What the two APIs do alike: find the agent, hand it the options, and answer in OpenAI's shapes."""

from functools import partial
from typing import Any

from msgspec import json
from starlette.responses import Response

from roundel.agents.agent import Agent
from roundel.agents.chat_agent import ChatAgent
from roundel.chat.options import ChatOptions
from roundel.chat.updates import Notice
from roundel.hosting.failures import failure_headers, json_response
from roundel.hosting.gate import Visit
from roundel.protocols.openai.server import Json, ParameterError, ending_error, error_object, unsupported
from roundel.protocols.openai.server_input import Admit
from roundel.runtime.access import Access
from roundel.runtime.failures import Failure
from roundel.runtime.order import Unable
from roundel.sessions.runs import Ending
from roundel.workflows.workflow import Pattern, Workflow

_decoder = json.Decoder(dict[str, Any])

UNABLE_TO_GIVE_INPUT = Unable(give_input="which this API cannot carry. Use AG-UI.")
UNABLE_TO_ANSWER = Unable("Use the Responses API with store=true, or AG-UI.", UNABLE_TO_GIVE_INPUT.give_input)


async def read_object(visit: Visit, messages_field: str) -> Json:
    """The request's body, checked against the host's limits."""
    body = await visit.read_json(_decoder)
    visit.limits.check_counts(messages=_length(body.get(messages_field)), tools=_length(body.get("tools")))
    return body


def _length(value: object) -> int:
    return len(value) if isinstance(value, list) else 0


async def choose(visit: Visit, model: str | None) -> Access:
    """Select the agent. A selector finds the model's name in `request.state.model`, on every route."""
    if model is not None:
        visit.limits.check_id("model", model)
    elif visit.mapping.is_catch_all:
        raise ParameterError("model", "It is required, and names the agent.")
    visit.request.state.model = model
    return await visit.choose(model)


def model_name(access: Access) -> str:
    """The chosen agent's name as a model. An unnamed one is kept under a path, which would make a poor name."""
    identity = access.choice.identity
    return "agent" if identity.startswith("/") else identity


def takes_options(agent: Agent) -> bool:
    """Whether a run's options reach a model. A pattern hands them to each member, so all of those must take them."""
    if agent.get_service(ChatAgent):
        return True
    pattern = agent.get_service(Pattern)
    if pattern:
        return all(map(takes_options, pattern.members))
    workflow = agent.get_service(Workflow)
    return workflow is not None and workflow.takes_options


def usable_options(agent: Agent, options: ChatOptions, notices: list[Notice]) -> ChatOptions:
    """The options that this agent can take. Chat front ends send the same to every model, so the rest are no error.

    If `instructions` are left out here, the endpoint must send them as a message.
    """
    if takes_options(agent):
        return options
    if options.tool_choice not in (None, "auto", "none"):
        raise unsupported("tool_choice", "It cannot call your tools.")
    ignored = [name for name in options.given() if name not in ("response_format", "instructions")]
    if ignored:
        notices.append(Notice("options_ignored", f"This agent takes no options, and ignored: {', '.join(ignored)}."))
    return ChatOptions(response_format=options.response_format)


def streams_text(agent: Agent, options: ChatOptions) -> bool:
    """Whether text may be sent as it comes. Words before one of the agent's own calls would spoil a JSON answer."""
    if options.response_format is None:
        return True
    chat = agent.get_service(ChatAgent)
    return chat is not None and not chat.options.tools and chat.client.get_service(Agent) is None


def admitter(visit: Visit, access: Access, notices: list[Notice]) -> Admit:
    """The function that applies the host's media policy to this caller's attachments."""
    return partial(visit.gate.media.admit, access=access, notices=notices)


def refusal(failure: Failure, param: str | None = None) -> Response:
    """The answer to a request that never ran. The SDKs show `x-request-id` as the error's `request_id`."""
    error = error_object(failure.status, failure.code, failure.message, param)
    return json_response({"error": error}, failure.status, failure_headers(failure) | {"x-request-id": failure.id})


def run_failure(ending: Ending) -> Response:
    """The answer to a run that failed. The SDKs would retry a 5xx unasked, and so run the agent's tools again."""
    status, error = ending_error(ending)
    return json_response({"error": error}, status, {"x-should-retry": "false"})
