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
from roundel.protocols.openai.server import Admit, Json, ParameterError, check_results, write_notices
from roundel.protocols.openai.server_events import ResponseWriter, begun
from roundel.protocols.openai.server_responses import ResponsesRequest, echoed, numbered, read_request
from roundel.runtime.access import Access
from roundel.runtime.order import Order
from roundel.runtime.run import Run


async def create_response(visit: Visit, *, detach: bool) -> Response | None:
    """Everything that can refuse the request comes before the stream begins."""
    body = await common.read_object(visit, "input")
    given = read_request(body)
    access = await common.choose(visit, given.model)
    continue_from_approval(given)
    await resolve_references(access, given)
    answers = given.answers()
    agent = await access.agent()
    notices: list[Notice] = []
    asked = given.options()
    options = common.usable_options(agent, asked, notices)
    keep, stream = given.store is not False, bool(given.stream)
    resume = digest([given.previous_response_id, body["input"]]) if answers else None
    async with AsyncExitStack() as stack:
        start = await find_start(access, stack, given.previous_response_id, keep=keep)
        if earlier := await check_answers(start, answers, resume):
            return _answer_again(earlier, stream=stream)
        messages = await _read_input(given, start.previous, common.admitter(visit, access, notices))
        run = start.run
        run.is_detached = keep and (detach or visit.asks_to_detach)
        response = echoed(body) | _begin(visit, access, run, given.model) | write_notices(notices)
        note = Note(response, stream, resume, shows_steps=stream and common.streams_text(agent, options))
        order = Order(
            numbered(messages, resume) if resume else messages,
            answers,
            unable=common.UNABLE_TO_GIVE_INPUT if keep else common.UNABLE_TO_ANSWER,
            is_listed=False if start.is_new_thread else None,
            via=VIA,
            note=note,
        )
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
    known = {item["id"] for item in previous.response["output"]} if previous else set()
    messages = await given.read_messages(admit, known)
    paused = bool(previous and previous.approvals)  # then its calls stay open, and may be answered later
    check_results(messages, "input", previous.pending if previous else (), every=not paused)
    if not messages and not paused and (previous is None or previous.response["status"] == "completed"):
        raise ParameterError("input", "It has nothing to respond to.")
    return messages


def _begin(visit: Visit, access: Access, run: Run, model: str | None) -> Json:
    # A selector must be able to choose the same agent again from the id alone.
    name = model if model and visit.mapping.select else common.model_name(access)
    id = Address(run.lease.key.thread or run.lease.run_id, run.lease.run_id, name).id
    if len(id) > visit.limits.id_length:
        raise ParameterError("model", "The name is too long to be part of a response's id.")
    return begun(id, model or name, int(time.time()))


def _answer_again(response: Json, *, stream: bool) -> Response:
    if not stream:
        return json_response(response)
    writer = ResponseWriter(response | begun(response["id"], response["model"], response["created_at"]), streams=True)
    writer.start()
    writer.replay(response)
    return Response(b"".join(writer.take_frames()), 200, {"cache-control": "no-store"}, "text/event-stream")
