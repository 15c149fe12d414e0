"""Stops input and output that a function or a judge does not allow."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from roundel.agents.resumes import from_owner
from roundel.agents.stopped import latest_input
from roundel.chat.ambient import current_context, current_run, within
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import guarded
from roundel.chat.metering import metering
from roundel.chat.outcome import blocked_reply
from roundel.chat.responder import BaseGuard, Respond
from roundel.chat.updates import Emit, MessageDone, Update
from roundel.content.messages import Message
from roundel.content.usage import Usage
from roundel.errors import Blocked, UsageError
from roundel.middleware.checks import Check, Checker, CheckFailed, as_checks
from roundel.middleware.context import is_provided
from roundel.middleware.guard_output import OutputWatch
from roundel.middleware.lasting import Lasting
from roundel.middleware.rewriting import text_of_data, texts_in
from roundel.sessions.turn import Stage
from roundel.sessions.values import Lasts, Slot

__all__ = ["Blocked", "Guard", "guarded"]

log = logging.getLogger("roundel.middleware")

BLOCKED = "[blocked]"
_MOST_VERDICTS = 50_000


class _Admission(Struct):
    """The guards' verdict on input before it was queued: the `words` that blocked it, or digests of `allowed` texts."""

    run_id: str | None
    allowed: list[str] = []
    words: str | None = None


_ADMISSION = Slot("admission", _Admission, Lasts.THREAD)


class Guard(BaseGuard):
    """Checks a run's `input` before it is stored or sent to a model, and its `output` before it is stored or shown.

    A check is a function of the text, which returns False or raises `Blocked` to stop it, or a judge: an agent whose
    instructions say what is allowed. One that fails blocks. The run then answers with the words of `Blocked`, or else
    with `message`, and its `finish_reason` is "refusal". With an output check, each message arrives whole.
    """

    def __init__(
        self,
        *,
        input: Check | Sequence[Check] | None = None,
        output: Check | Sequence[Check] | None = None,
        message: str = "I can't help with that.",
    ) -> None:
        self._input = as_checks(input, "input")
        self._output = as_checks(output, "output")
        if not self._input and not self._output:
            raise UsageError("A Guard needs a check. Pass input=, output= or both.")
        self._words = message
        self._verdicts: Lasting[dict[str, bool]] = Lasting({})

    @property
    def may_stop_input(self) -> bool:
        return bool(self._input)

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        watches = current_context().watches
        if any(watch.guard is self for watch in watches):
            return await call_next(request, emit)
        checker = Checker(self._words)
        try:
            request = await self._allowed_input(request, checker, _admission(request))
        except Blocked as blocked:
            return answer_for(blocked, request).replace(usages=checker.usages)
        watch = OutputWatch(self, self._output, checker, request.session or request.parent)
        shown: list[Message] = []
        used: list[Usage] = []

        def show(update: Update) -> None:
            if type(update) is MessageDone:
                shown.append(update.message)
            emit(update)

        try:
            with within(watches=(*watches, watch)), metering(used.append):
                response = await watch.model_call(request, show, call_next)
        except Exception as error:
            # On its way here, a workflow or a tool may have made another error of it.
            stop = watch.blocked or error
            if not isinstance(stop, Blocked):
                raise
            response = Response([*shown, blocked_reply(stop.words)], "refusal", used, pending=())
        return response.replace(usages=[*response.usages, *checker.usages])

    async def admit(self, request: Request) -> Request:
        session = request.session
        earlier = _admission(request)
        if not self._input or (earlier and earlier.words is not None):
            return request
        try:
            request = await self._allowed_input(request, Checker(self._words))
            admission = _Admission(_run_id(), allowed=[_digest(text) for text in _latest_texts(request)])
        except Blocked as blocked:
            request = request.replace(messages=_withheld_input(request), background=(), resume=())
            admission = _Admission(_run_id(), words=blocked.words)
        if session:
            session.write(_ADMISSION, admission)
        return request

    async def _allowed_input(self, request: Request, checker: Checker, admission: _Admission | None = None) -> Request:
        """The request with only allowed input. Raises `Blocked` if the latest input is not allowed.

        A blocked message earlier in a transcript is replaced by a mark. What a context provider added is left out if it
        is blocked, since it would come again with every turn.
        """
        if admission and admission.words is not None:
            raise Blocked(admission.words)
        if not self._input:
            return request
        latest = latest_input(request.messages)
        earlier = request.messages[: len(request.messages) - len(latest)]
        texts = _latest_texts(request)
        if admission:
            allowed = set(admission.allowed)
            texts = [text for text in texts if _digest(text) not in allowed]
        try:
            await checker.ask(self._input, texts)
        except Blocked as blocked:
            if len(latest) == 1 and len(texts) == 1 and not isinstance(blocked, CheckFailed):
                self._remember(latest, is_allowed=False)
            raise
        self._remember(latest, is_allowed=True)
        stopped = await self._blocked_among([each for each in earlier if each.role == "user"], checker)
        if stopped:
            earlier = [_withheld(message) if message.id in stopped else message for message in earlier]
            request = request.replace(messages=[*earlier, *latest])
        left_out = await self._blocked_among(list(filter(is_provided, request.background)), checker)
        if left_out:
            log.warning("A guard blocked what a context provider added, so the model was not shown it.")
            request = request.replace(background=[each for each in request.background if each.id not in left_out])
        return request

    async def _blocked_among(self, messages: Sequence[Message], checker: Checker) -> set[str]:
        """The ids of the blocked ones. Those with no known verdict are checked together, and then by halves."""
        verdicts = self._verdicts.get()
        known = [(message, verdicts.get(_digest(tuple(message.parts)))) for message in messages]
        stopped = {message.id for message, verdict in known if verdict is False}
        batches = [[message for message, verdict in known if verdict is None]]
        while batches:
            batch = batches.pop()
            try:
                await checker.ask(self._input, [text for message in batch for text in texts_in(message)])
            except CheckFailed:
                raise
            except Blocked:
                if len(batch) > 1:
                    half = len(batch) // 2
                    batches += [batch[:half], batch[half:]]
                else:
                    stopped.add(batch[0].id)
                    self._remember(batch, is_allowed=False)
            else:
                self._remember(batch, is_allowed=True)
        return stopped

    def _remember(self, messages: Sequence[Message], *, is_allowed: bool) -> None:
        verdicts = self._verdicts.get()
        if len(verdicts) > _MOST_VERDICTS:
            verdicts.clear()
        verdicts.update({_digest(tuple(message.parts)): is_allowed for message in messages})


def answer_for(blocked: Blocked, request: Request) -> Response[Any]:
    """The answer to a request that was stopped. If its input is not yet stored, only its place will be."""
    session = request.session
    if session and session.turn:
        session.turn.arrive(_withheld_input(request), Stage.IN_MIDDLEWARE)
    return Response([blocked_reply(blocked.words)], "refusal")


def _withheld_input(request: Request) -> list[Message]:
    """A mark in the place of each message of the latest input. A tool's result keeps no place."""
    return [_withheld(message) for message in latest_input(request.messages) if message.role != "tool"]


def _withheld(message: Message) -> Message:
    return Message(message.role, BLOCKED, message.id)


def _latest_texts(request: Request) -> list[str]:
    """The texts that the user has just sent.

    Other people's decisions are not among them. They come again with each run, so blocking one would end the thread.
    """
    context = [message for message in request.background if not is_provided(message)]
    messages = (*context, *latest_input(request.messages))
    answers = [[answer.reason, answer.value] for answer in from_owner(request)]
    texts = [text for message in messages for text in texts_in(message)]
    return texts + text_of_data(answers)


def _digest(content: object) -> str:
    """The key of a verdict. It covers the owner and the agent too, since a check may depend on either."""
    run = current_run()
    owner = run and (run.key.isolation, run.caller.tenant, run.key.agent)
    return hashlib.blake2s(repr((owner, content)).encode(), digest_size=16).hexdigest()


def _admission(request: Request) -> _Admission | None:
    """The verdict on this run's input, if it was checked before it was queued."""
    if request.session is None:
        return None
    admission = request.session.read(_ADMISSION)
    if admission and admission.run_id == _run_id():
        return admission
    return None


def _run_id() -> str | None:
    run = current_run()
    return run.run_id if run else None
