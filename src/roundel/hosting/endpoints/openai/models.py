"""GET /models: the agents that the caller may use. None of them is built."""

from starlette.responses import Response

from roundel.errors import RequestError
from roundel.hosting.endpoints.openai.common import choose, model_name
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.openai.server import Json


async def list_models(visit: Visit) -> Response:
    names = await _usable_names(visit)
    return json_response({"object": "list", "data": [_model(name) for name in names]})


async def _usable_names(visit: Visit) -> list[str]:
    if visit.mapping.is_catch_all:
        directory = visit.gate.directory
        return [name for name in directory.agents if await directory.allows(name, visit.ctx)]
    try:
        access = await choose(visit, None)
    except RequestError as error:
        if error.status in (403, 404):
            return []
        raise
    return [model_name(access)]


async def read_model(visit: Visit) -> Response:
    name = visit.request.path_params["roundel_model"]
    await choose(visit, name)
    return json_response(_model(name))


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "roundel"}
