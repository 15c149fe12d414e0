"""The routes through which a caller rates a thread's answers. They take no lease, so a run may be live."""

from msgspec import Struct, json
from starlette.responses import Response

from roundel.content.caller import names_of
from roundel.hosting.endpoints.threads import path_ids
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.runtime.feedback import rate, ratings_in, write_feedback
from roundel.sessions.feedback import Rating


class _Verdict(Struct, rename="camel"):
    message_id: str
    rating: Rating | None
    comment: str | None = None


_verdict = json.Decoder(_Verdict)


async def give_feedback(visit: Visit) -> Response:
    access = await visit.choose()
    thread_id, _ = path_ids(visit)
    verdict = await visit.read_json(_verdict)
    await rate(access, thread_id, verdict.message_id, verdict.rating, verdict.comment or "")
    return Response(status_code=204)


async def list_feedback(visit: Visit) -> Response:
    """The caller's own, also in a thread that others share."""
    access = await visit.choose()
    _, user = names_of(access.caller)
    rows = await ratings_in(await access.shelf(path_ids(visit)[0]), user)
    return json_response({"feedback": [write_feedback(row) for row in rows]})
