"""OpenAI's API: Chat Completions, Responses and the model list, with agents as the models."""

from functools import partial

from starlette.routing import Route
from starlette.types import ASGIApp

from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.openai import models, stored
from roundel.hosting.endpoints.openai.common import refusal
from roundel.hosting.endpoints.openai.completions import complete
from roundel.hosting.endpoints.openai.responses import create_response
from roundel.hosting.gate import Endpoint, Gate, Handler, Visit
from roundel.protocols.openai.server import ParameterError
from roundel.runtime.failures import report


def routes(gate: Gate, mapping: Mapping, *, detach: bool) -> list[Route]:
    """The routes under one base URL. With `detach`, the runs of stored responses go on when their client leaves."""
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/chat/completions", complete),
        ("POST", "/responses", partial(create_response, detach=detach)),
        ("GET", "/responses/{roundel_response}", stored.read_response),
        ("DELETE", "/responses/{roundel_response}", stored.delete_response),
        ("POST", "/responses/{roundel_response}/cancel", stored.cancel_response),
        ("GET", "/models", models.list_models),
        ("GET", "/models/{roundel_model:path}", models.read_model),
    ]
    return [
        Route(mapping.path + path, Endpoint(gate, mapping, partial(_naming_param, handler), refusal), methods=[method])
        for method, path, handler in table
    ]


async def _naming_param(handler: Handler, visit: Visit) -> ASGIApp | None:
    try:
        return await handler(visit)
    except ParameterError as error:
        return refusal(report(error), error.param)
