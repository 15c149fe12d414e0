"""POST /chat/completions: a run that keeps nothing."""

from itertools import takewhile

from starlette.responses import Response

from roundel._util import new_id
from roundel.chat.exchange import Request
from roundel.chat.updates import Notice
from roundel.hosting.endpoints.openai import common
from roundel.hosting.endpoints.openai.stream import AnswerStream
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.openai.server import read_body
from roundel.protocols.openai.server_answer import write_notices
from roundel.protocols.openai.server_chat import ChatRequest, ChunkWriter, completion, completion_head
from roundel.runtime.order import Order


async def complete(visit: Visit) -> Response | None:
    """Everything that can refuse the request comes before the stream begins."""
    given = read_body(await common.read_object(visit, messages_field="messages"), ChatRequest)
    access = await common.choose(visit, given.model)
    agent = await access.agent()
    notices: list[Notice] = []
    options = common.usable_options(agent, given.options(), notices)
    messages = await given.read_messages(common.admitter(visit, access, notices))
    request = Request(messages, options)
    if common.takes_options(agent):
        request = _with_instructions(request)
    id = new_id()
    model = given.model or common.model_name(access)
    async with access.open_run(None, id) as run:
        await run.accept(agent, Order(request.messages, unable=common.UNABLE_TO_ANSWER), request.options)
        if given.stream:
            usage = bool(given.stream_options and given.stream_options.include_usage)
            head = completion_head(id, model, "chat.completion.chunk")
            writer = ChunkWriter(head, usage=usage, is_legacy=given.is_legacy)
            writer.start(write_notices(notices))
            stream = AnswerStream(writer, shows_steps=common.streams_text(agent, options))
            visit.stream(run.feed, stream.encode, run.reader_left)
            await run.finish()
            return None
        run.feed.close()  # nobody can read the updates of a run that keeps nothing
        with visit.waiting_for(run):
            ended = await run.finish()
    if ended.ending.status != "finished":
        return common.run_failure(ended.ending)
    head = completion_head(id, model, "chat.completion")
    return json_response(head | completion(ended.response, is_legacy=given.is_legacy) | write_notices(notices))


def _with_instructions(request: Request) -> Request:
    """Opening system messages become the call's instructions, which follow the agent's own."""
    opening = [message.text for message in takewhile(lambda message: message.role == "system", request.messages)]
    if not opening:
        return request
    options = request.options.replace(instructions="\n\n".join(opening))
    return Request(request.messages[len(opening) :], options)
