"""POST /responses: a run that is kept, unless the caller says otherwise."""

import time
from contextlib import AsyncExitStack

from starlette.responses import Response

from roundel.chat.exchange import Request
from roundel.chat.messages import Message
from roundel.chat.updates import Notice, discard
from roundel.hosting.endpoints.openai import common
from roundel.hosting.endpoints.openai.chain import Address, Chain, Record, digest
from roundel.hosting.endpoints.openai.continuing import check_answers, find_place
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.hosting.runs import Run
from roundel.protocols.openai.server import Json, ParameterError, check_results
from roundel.protocols.openai.server_events import ResponseWriter, begun
from roundel.protocols.openai.server_responses import ResponsesRequest, echoed, numbered, read_request
from roundel.sessions.history import Ending


async def create_response(visit: Visit, *, detach: bool) -> Response | None:
    """Everything that can refuse the request comes before the stream begins."""
    body = await common.read_object(visit, "input")
    given = read_request(body)
    await common.choose(visit, given.model)
    options, answers, agent, notices = given.options(), given.answers(), await visit.agent(), list[Notice]()
    live = common.streams_text(common.check_options(agent, options, given.parameter), options)
    keep, stream = given.store is not False, bool(given.stream)
    detach = keep and (detach or visit.asks_to_detach)
    resume = digest([given.previous_response_id, body["input"]]) if answers else None
    async with AsyncExitStack() as stack:
        run, previous = place = await find_place(visit, stack, given.previous_response_id, keep=keep)
        if earlier := check_answers(place, answers, resume):
            await visit.gate.runner.release(run)
            return _answer_again(visit, Chain(run.session).response(earlier), stream=stream)
        messages = await _read_input(visit, given, previous, notices)
        request = Request(numbered(messages, resume) if resume else messages, options, resume=answers)
        response, settings = _begin(visit, run, given.model) | common.write_notices(notices), echoed(body)
        record = (
            Chain(run.session).begin(run.lease.run_id, response, settings, resume, streamed=stream) if keep else None
        )
        if stream:
            writer = _start_stream(visit, settings | response, None if detach else run)
        else:
            writer = ResponseWriter(settings | response)
            if not detach:
                stack.enter_context(common.cancelled_on_disconnect(visit, run))

        del body, given  # a long transcript need not be held twice for as long as its stream lasts

        def conclude(ending: Ending) -> Ending:
            ending = common.refuse_pause(run, ending)
            writer.conclude(ending, run.response)
            if record:
                Chain(run.session).end(run.lease.run_id, record, writer.response, ending)
            return ending

        ending = await run.execute(agent, request, writer.emit if stream and live else discard, conclude)
        if stream:
            writer.end(ending)
            return None
        return json_response(writer.response) if ending.status == "finished" else common.run_failure(ending)


async def _read_input(
    visit: Visit, given: ResponsesRequest, previous: Record | None, notices: list[Notice]
) -> list[Message]:
    known = {item["id"] for item in previous.response["output"]} if previous else set()
    messages = await given.read_messages(common.admitter(visit, notices), known)
    paused = bool(previous and previous.approvals)  # then its calls stay open, and may be answered later
    check_results(messages, "input", previous.pending if previous else (), every=not paused)
    if not messages and not paused and (previous is None or previous.response["status"] == "completed"):
        raise ParameterError("input", "It has nothing to respond to.")
    return messages


def _begin(visit: Visit, run: Run, model: str | None) -> Json:
    # A selector must be able to choose the same agent again from the id alone.
    name = model if model and visit.mapping.select else common.model_name(visit)
    id = Address(run.lease.key.thread or run.lease.run_id, run.lease.run_id, name).id
    if len(id) > visit.gate.limits.id_length:
        raise ParameterError("model", "The name is too long to be part of a response's id.")
    return begun(id, model or name, int(time.time()))


def _start_stream(visit: Visit, response: Json, cancels: Run | None) -> ResponseWriter:
    feed = visit.new_feed()
    writer = ResponseWriter(response, feed.push, feed.wake)
    feed.flush = writer.flush
    writer.start()
    visit.stream(feed, on_leave=cancels.cancel if cancels else None)
    return writer


def _answer_again(visit: Visit, response: Json, *, stream: bool) -> Response | None:
    if not stream:
        return json_response(response)
    opening = response | begun(response["id"], response["model"], response["created_at"])
    _start_stream(visit, opening, None).replay(response)
    return None
