"""The official OpenAI client in front of a served host. It validates every answer against the SDK's own types."""

from contextlib import asynccontextmanager

import openai

from tests.support.agui import new_host
from tests.support.serving import serve

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@asynccontextmanager
async def connect(host):
    """Serve a host, and yield ada's client of /v1."""
    async with serve(host) as url:
        settings = {"base_url": f"{url}/v1", "api_key": "ada", "max_retries": 0, "_strict_response_validation": True}
        async with openai.AsyncOpenAI(**settings) as client:
            yield client


def hosted(agent, **options):
    """`connect`, for one agent on a new host."""
    host = new_host(**options)
    host.map_openai("/v1", agent)
    return connect(host)


def said(request):
    """What a model was sent, as (role, text) pairs."""
    return [(m.role, m.text or "".join(r.content for r in m.tool_results)) for m in request.messages]
