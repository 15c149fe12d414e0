"""Takes card numbers, addresses and the like out of everything that a run stores, shows or sends to a model."""

import inspect
import re
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

from msgspec import DecodeError, json

from roundel._util import on_thread, thread_pool
from roundel.chat.ambient import current_context, within
from roundel.chat.announcer import checked
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import BaseGuard, Respond
from roundel.chat.updates import Emit, discard
from roundel.chat.watch import Watch
from roundel.content.approvals import Approval
from roundel.content.messages import Message, ToolCall, ToolResult
from roundel.errors import Blocked, RoundelError, ToolError, UsageError
from roundel.middleware.checks import CheckFailed, log_failure
from roundel.middleware.guard import answer_for
from roundel.middleware.redact_stream import RedactedStream, Redaction, TextStream
from roundel.middleware.rewriting import Rewriter, changed, size_of
from roundel.middleware.scanning import LONG_TEXT, PLACEHOLDER, StreamScanner, scanner_for
from roundel.middleware.sensitive import KINDS
from roundel.middleware.vault import Vault
from roundel.sessions.session import Session
from roundel.tools.context import Paused
from roundel.tools.results import to_result

T = TypeVar("T")
Rule: TypeAlias = Literal["card", "iban", "email", "phone", "api_key"] | re.Pattern[str] | Callable[[str], str]
_SHORTEST_KEY = 32
_threads = thread_pool(8, "roundel-redact")


class Redact(BaseGuard):
    """Replaces values with placeholders such as `[card]`, before they are stored, shown, traced or sent to a model.

    A rule is a kind's name, a compiled pattern, or a function from text to text. With none, all kinds are redacted.
    The values in `keep` stay. The tools named in `reveal_to` are given the values behind placeholders, which the thread
    then keeps encrypted under `key`. It acts outside all other middleware, wherever it is in `use()`.
    """

    acts_first = True

    def __init__(
        self, *rules: Rule, keep: Collection[str] = (), reveal_to: Collection[str] = (), key: str | bytes | None = None
    ) -> None:
        for rule in rules:
            _check_rule(rule)
        for name, given in (("keep", keep), ("reveal_to", reveal_to)):
            if isinstance(given, str) or not all(isinstance(each, str) for each in given):
                raise UsageError(f"{name} takes a list of strings, not {given!r}.")
        if reveal_to and len(key or "") < _SHORTEST_KEY:
            raise UsageError(
                f"reveal_to needs a key of at least {_SHORTEST_KEY} characters, to encrypt the values that it keeps. "
                "Make one with secrets.token_urlsafe(), and give every worker the same."
            )
        patterns = tuple(rule for rule in rules or KINDS if isinstance(rule, str | re.Pattern))
        self.scanner = scanner_for(patterns, frozenset(keep))
        self.functions = [rule for rule in rules if callable(rule)]
        self.reveal_to = frozenset(reveal_to)
        if isinstance(key, str):
            key = key.encode()
        self._key = key if reveal_to else None
        # A cache keeps answers as they were redacted, so they are of no use under other rules.
        names = [getattr(rule, "__qualname__", None) or repr(rule) for rule in rules]
        self.cache_key = [names, sorted(keep), sorted(reveal_to)]

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        watches = current_context().watches
        for watch in watches:
            if watch.guard is self:
                return await watch.model_call(request, emit, call_next)
        watch = self._watch(request.session or request.parent)
        # First in line, so that it is nearer to models and tools than a `Guard`, whose judge must not see the values.
        with within(watches=(watch, *watches)):
            try:
                return await watch.model_call(request, emit, call_next)
            except Blocked as blocked:
                return answer_for(blocked, request)
            finally:
                watch.release()

    async def admit(self, request: Request) -> Request:
        return await self._watch(request.session).request(request)

    async def admit_data(self, data: T, session: Session | None) -> T:
        redacted: T = await _off_the_loop_if_long(len(json.encode(data)), self._watch(session).redact_data, data)
        return redacted

    def _watch(self, session: Session | None) -> "_RedactWatch":
        vault = Vault(self._key, session) if self._key else None
        return _RedactWatch(self, session, vault)


class _RedactWatch(Watch):
    """One `Redact` in one run."""

    def __init__(self, redact: Redact, session: Session | None, vault: Vault | None) -> None:
        super().__init__(redact)
        self._redact = redact
        self._session = session
        self._vault = vault
        self._replace = vault.put if vault else _placeholder
        self._already_redacted: set[int] = set()  # as hashes: the same text comes by many times
        self._latest_request: Request | None = None
        self._rewriter = Rewriter(self._text)
        self._streams = Redaction(self._rewriter, self._new_stream)

    def release(self) -> None:
        """Drop what the run held. This object is in a reference cycle, so it would wait for the garbage collector."""
        self._latest_request = None
        self._session = None
        self._streams.latest = None
        self._already_redacted.clear()

    def redact_message(self, message: Message) -> Message:
        return self._rewriter.message(message)

    def redact_data(self, data: Any) -> Any:
        return self._rewriter.data(data)

    async def request(self, request: Request) -> Request:
        if request is self._latest_request:
            return request
        size = size_of(request.messages) + size_of(request.background) + len(request.options.instructions or "")
        self._latest_request = await _off_the_loop_if_long(size, self._request, request)
        return self._latest_request

    def _request(self, request: Request) -> Request:
        rewriter = self._rewriter
        resume = [
            changed(each, reason=rewriter.data(each.reason), value=rewriter.data(each.value)) for each in request.resume
        ]
        return request.replace(
            messages=rewriter.messages(request.messages),
            background=rewriter.messages(request.background),
            options=changed(request.options, instructions=rewriter.data(request.options.instructions)),
            resume=tuple(resume),
        )

    async def model_call(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        stream = getattr(emit, "__self__", None)
        # If `emit` is already this run's redacted stream, one more would do the same work again.
        if not (isinstance(stream, RedactedStream) and stream.serves(self._streams)):
            stream = RedactedStream(self._streams, emit)
        if emit is not discard:
            emit = stream.emit
        try:
            response = await call_next(await self.request(request), emit)
        except Exception as error:
            self._raise_redacted(error)
            raise
        messages = self._rewriter.messages(checked(response, call_next).messages)
        for message in messages:
            stream.end_message(message)
        pending: Any = response.pending and [self._rewriter.part(call) for call in response.pending]
        return changed(response, messages=messages, pending=pending, approvals=self._approvals(response.approvals))

    async def tool_call(self, call: ToolCall, call_next: Callable[[], Awaitable[Any]]) -> Any:
        try:
            value = await call_next()
        except Paused as paused:
            paused.approvals = self._approvals(paused.approvals)
            raise
        except Exception as error:
            self._raise_redacted(error)
            raise
        finally:
            self._redact_state()
        if isinstance(value, Iterator):
            value = list(value)
        result = to_result(call, value)
        size = size_of([Message("tool", [result])])
        return await _off_the_loop_if_long(size, self._result, call, value, result)

    def arguments(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._vault and tool in self._redact.reveal_to:
            revealed: dict[str, Any] = Rewriter(self._vault.reveal).data(arguments)
            return revealed
        Rewriter(self._refuse_placeholder).data(arguments)
        return arguments

    def _refuse_placeholder(self, text: str, label: str) -> str:
        """Raises for an argument that is a placeholder. A tool would otherwise save "[email]" as an address."""
        placeholder = PLACEHOLDER.fullmatch(text)
        if placeholder and placeholder[1] in self._redact.scanner.kinds:
            raise ToolError(f"The call was not run: {text} stands for a redacted value, which this tool cannot have.")
        return text

    def _text(self, text: str, label: str = "") -> str:
        if hash((label, text)) in self._already_redacted:
            return text
        try:
            text = self._redact.scanner.redact(text, self._replace, label)
            for function in self._redact.functions:
                text = _checked_text(function(text))
            self._already_redacted.add(hash((label, text)))
            return text
        except Exception as error:
            log_failure(error)
        raise CheckFailed  # out here, so that it carries no error that may quote the text

    def _new_stream(self) -> TextStream:
        if self._redact.functions:
            return _WholeText(self._text)
        return StreamScanner(self._redact.scanner, self._replace)

    def _result(self, call: ToolCall, value: Any, result: ToolResult) -> Any:
        """A tool's value, redacted. Data stays data, since a workflow or a model's code may go on to use it."""
        plain = result.content if isinstance(value, str) else _result_data(result)
        new = self._rewriter.data(plain)
        media = tuple(map(self._rewriter.media, result.media))
        if new != plain or media != result.media:
            value = [new, *media] if media else new
            result = to_result(call, value)
        self._text(result.content)  # so that it is known when it comes by in a message, which is on the event loop
        return value

    def _approvals(self, approvals: Any) -> Any:
        def redacted(approval: Approval) -> Approval:
            call = approval.call and self._rewriter.part(approval.call)
            return changed(approval, call=call, message=self._rewriter.data(approval.message))

        return approvals and [redacted(approval) for approval in approvals]

    def _redact_state(self) -> None:
        if self._session:
            state = self._session.state
            new = self._rewriter.data(state)
            if new is not state:
                self._session.state = new

    def _raise_redacted(self, error: Exception) -> None:
        """Errors are logged with their causes. If any of them quotes a value, raise one that does not."""
        if isinstance(error, Blocked):
            return
        report = "".join(traceback.format_exception(error))
        redacted = self._text(report)
        if redacted == report:
            return
        if isinstance(error, RoundelError):  # its class decides what the model and the client are told
            error.args = tuple(self._rewriter.data(error.args))
            vars(error).update(self._rewriter.data(vars(error)))
            raise error from None
        if isinstance(error, TimeoutError):
            raise TimeoutError(redacted) from None
        raise RuntimeError(redacted) from None


class _WholeText:
    """A stream that holds back all of a text until it ends, since there is no telling what a function might find."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._pieces: list[str] = []

    def feed(self, piece: str) -> str:
        self._pieces.append(piece)
        return ""

    def end(self) -> str:
        return self._redact("".join(self._pieces))


async def _off_the_loop_if_long(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, on a thread if its text is long. That can take seconds, and others need the event loop."""
    if size <= LONG_TEXT:
        return function(*arguments)
    return await on_thread(_threads, function, *arguments)


def _placeholder(kind: str, value: str) -> str:
    return f"[{kind}]"


def _result_data(result: ToolResult) -> Any:
    try:
        return json.decode(result.content)
    except DecodeError:  # text parts
        return result.content


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(f"A function of Redact must return the text, not {type(text).__name__}.")
    return text


def _check_rule(rule: object) -> None:
    if isinstance(rule, str):
        if rule not in KINDS:
            raise UsageError(f"Redact knows {', '.join(KINDS)}, but not {rule!r}. For a pattern, use re.compile().")
    elif inspect.iscoroutinefunction(rule):
        raise UsageError("A function of Redact cannot be async, since it acts on a stream. A Guard's check can be.")
    elif not callable(rule) and not (isinstance(rule, re.Pattern) and isinstance(rule.pattern, str)):
        raise UsageError(f"Redact takes names, patterns of text and functions, each on its own, not {rule!r}.")
