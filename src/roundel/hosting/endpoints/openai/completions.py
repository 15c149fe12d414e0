"""POST /chat/completions: a run that keeps nothing."""

from itertools import takewhile

from starlette.responses import Response

from roundel._util import new_id
from roundel.chat.exchange import Request
from roundel.chat.updates import Notice, discard
from roundel.hosting.endpoints.openai import common
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.openai.server import read_body
from roundel.protocols.openai.server_chat import ChatRequest, ChunkWriter, completion, completion_head


async def complete(visit: Visit) -> Response | None:
    """Everything that can refuse the request comes before the stream begins."""
    given = read_body(await common.read_object(visit, "messages"), ChatRequest)
    await common.choose(visit, given.model)
    options, agent, notices = given.options(), await visit.agent(), list[Notice]()
    chat = common.check_options(agent, options, given.parameter)
    request = Request(await given.read_messages(common.admitter(visit, notices)), options)
    if chat:
        request = _with_instructions(request)
    id, model = new_id(), given.model or common.model_name(visit)
    async with visit.open_run(None, "", id) as run:
        if not given.stream:
            with common.cancelled_on_disconnect(visit, run):
                ending = common.refuse_pause(run, await run.execute(agent, request, discard))
            if run.response is None or ending.status != "finished":
                return common.run_failure(ending)
            head = completion_head(id, model, "chat.completion")
            return json_response(head | completion(run.response) | common.write_notices(notices))
        feed = visit.new_feed()
        usage = bool(given.stream_options and given.stream_options.include_usage)
        writer = ChunkWriter(completion_head(id, model, "chat.completion.chunk"), feed.push, feed.wake, usage=usage)
        feed.flush = writer.flush
        writer.start(common.write_notices(notices))
        visit.stream(feed, on_leave=run.cancel)
        ending = await run.execute(agent, request, writer.emit if common.streams_text(chat, options) else discard)
        writer.end(common.refuse_pause(run, ending), run.response)
    return None


def _with_instructions(request: Request) -> Request:
    """Opening system messages become the call's instructions, which follow the agent's own."""
    opening = [message.text for message in takewhile(lambda message: message.role == "system", request.messages)]
    if not opening:
        return request
    options = request.options.replace(instructions="\n\n".join(opening))
    return Request(request.messages[len(opening) :], options)
