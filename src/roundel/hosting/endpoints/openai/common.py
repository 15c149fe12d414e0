"""What the two APIs do alike: find the agent, hand it the options, and answer in OpenAI's shapes."""

from collections.abc import Callable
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
from roundel.protocols.openai.server import Admit, Json, ParameterError, ending_error, error_object, unsupported
from roundel.runtime.access import Access
from roundel.runtime.failures import Failure
from roundel.runtime.order import Unable
from roundel.sessions.runs import Ending

_decoder = json.Decoder(dict[str, Any])

UNABLE_TO_GIVE_INPUT = Unable(give_input="which this API cannot carry. Use AG-UI.")
UNABLE_TO_ANSWER = Unable("Use the Responses API with store=true, or AG-UI.", UNABLE_TO_GIVE_INPUT.give_input)


async def read_object(visit: Visit, messages: str) -> Json:
    """The body, within the limits. `messages` names its list of messages."""
    body = await visit.read_json(_decoder)
    counts = [len(body[name]) if isinstance(body.get(name), list) else 0 for name in (messages, "tools")]
    visit.limits.check_counts(messages=counts[0], tools=counts[1])
    return body


async def choose(visit: Visit, model: str | None) -> Access:
    """Select the agent. A selector finds the model's name in `request.state.model`, on every route."""
    if model is not None:
        visit.limits.check_id("model", model)
    elif visit.mapping.target is None and visit.mapping.select is None:
        raise ParameterError("model", "It is required, and names the agent.")
    visit.request.state.model = model
    return await visit.choose(model)


def model_name(access: Access) -> str:
    """The chosen agent's name as a model. An unnamed one is kept under a path, which would make a poor name."""
    return "agent" if access.choice.identity.startswith("/") else access.choice.identity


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


def admitter(visit: Visit, access: Access, notices: list[Notice]) -> Admit:
    """Holds a caller's attachments to the host's media policy."""
    return partial(visit.gate.media.admit, isolation=access.isolation, notices=notices)


def refusal(failure: Failure, param: str | None = None) -> Response:
    """The answer to a request that never ran. The SDKs show `x-request-id` as the error's `request_id`."""
    error = error_object(failure.status, failure.code, failure.message, param)
    return json_response({"error": error}, failure.status, failure_headers(failure) | {"x-request-id": failure.id})


def run_failure(ending: Ending) -> Response:
    """The answer to a run that failed. The SDKs would retry a 5xx unasked, and so run the agent's tools again."""
    status, error = ending_error(ending)
    return json_response({"error": error}, status, {"x-should-retry": "false"})
