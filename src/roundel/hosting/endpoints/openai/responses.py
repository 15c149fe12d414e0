"""POST /responses: a run that is kept, unless the caller says otherwise."""

import time
from contextlib import AsyncExitStack

from starlette.responses import Response

from roundel.chat.updates import Notice
from roundel.content.messages import Message
from roundel.hosting.endpoints.openai import common
from roundel.hosting.endpoints.openai.continuing import Previous, check_answers, find_start
from roundel.hosting.endpoints.openai.records import VIA, Address, Note, digest
from roundel.hosting.endpoints.openai.references import continue_from_approval, resolve_references
from roundel.hosting.endpoints.openai.stream import AnswerStream
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.openai.server import Json, ParameterError
from roundel.protocols.openai.server_answer import write_notices
from roundel.protocols.openai.server_events import ResponseWriter, at_its_start, new_response
from roundel.protocols.openai.server_input import Admit, check_results
from roundel.protocols.openai.server_responses import ResponsesRequest, echoed, numbered, read_request
from roundel.runtime.access import Access
from roundel.runtime.order import Order
from roundel.runtime.run import Run


async def create_response(visit: Visit, *, detach: bool) -> Response | None:
    """Everything that can refuse the request comes before the stream begins."""
    body = await common.read_object(visit, messages_field="input")
    given = read_request(body)
    access = await common.choose(visit, given.model)
    continue_from_approval(given)
    await resolve_references(access, given)
    answers = given.answers()
    agent = await access.agent()
    notices: list[Notice] = []
    asked = given.options()
    options = common.usable_options(agent, asked, notices)
    keep = given.store is not False
    stream = bool(given.stream)
    resume = digest([given.previous_response_id, body["input"]]) if answers else None
    async with AsyncExitStack() as stack:
        start = await find_start(access, stack, given.previous_response_id, keep=keep)
        earlier = await check_answers(start, answers, resume)
        if earlier:
            return _answer_again(earlier, stream=stream)
        messages = await _read_input(given, start.previous, common.admitter(visit, access, notices))
        if resume:
            messages = numbered(messages, resume)
        run = start.run
        run.is_detached = keep and (detach or visit.asks_to_detach)
        response = echoed(body) | _begin(visit, access, run, given.model) | write_notices(notices)
        note = Note(response, stream, resume, shows_steps=stream and common.streams_text(agent, options))
        unable = common.UNABLE_TO_GIVE_INPUT if keep else common.UNABLE_TO_ANSWER
        is_listed = False if start.is_new_thread else None  # None leaves a thread as it is
        order = Order(messages, answers, unable=unable, is_listed=is_listed, via=VIA, note=note)
        if asked.instructions and not options.instructions:
            order.background = [Message("system", asked.instructions)]
        del body, given  # a long transcript need not be held twice for as long as its stream lasts
        await run.accept(agent, order, options)
        writer = ResponseWriter(response, streams=stream)
        if stream:
            writer.start()
            visit.stream(run.feed, AnswerStream(writer, shows_steps=note.shows_steps).encode, run.reader_left)
            await run.finish()
            return None
        with visit.waiting_for(run):
            ended = await run.finish()
    if ended.ending.status != "finished":
        return common.run_failure(ended.ending)
    writer.conclude(ended.ending, ended.response)
    return json_response(writer.response)


async def _read_input(given: ResponsesRequest, previous: Previous | None, admit: Admit) -> list[Message]:
    if previous is None:
        messages = await given.read_messages(admit, known=())
        check_results(messages, "input")
        needs_input = True
    else:
        messages = await given.read_messages(admit, known={item["id"] for item in previous.response["output"]})
        is_paused = bool(previous.approvals)  # then its calls stay open, and may be answered later
        check_results(messages, "input", previous.pending, every=not is_paused)
        needs_input = not is_paused and previous.response["status"] == "completed"
    if needs_input and not messages:
        raise ParameterError("input", "It has nothing to respond to.")
    return messages


def _begin(visit: Visit, access: Access, run: Run, model: str | None) -> Json:
    # A selector must be able to choose the same agent again from the id alone.
    name = model if model and visit.mapping.select else common.model_name(access)
    id = Address(run.lease.key.thread or run.lease.run_id, run.lease.run_id, name).id
    if len(id) > visit.limits.id_length:
        raise ParameterError("model", "The name is too long to be part of a response's id.")
    return new_response(id, model or name, int(time.time()))


def _answer_again(response: Json, *, stream: bool) -> Response:
    if not stream:
        return json_response(response)
    writer = ResponseWriter(at_its_start(response), streams=True)
    writer.start()
    writer.replay(response)
    return Response(b"".join(writer.take_frames()), 200, {"cache-control": "no-store"}, "text/event-stream")
