"""Every error that Roundel raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class RoundelError(Exception):
    """The base of all Roundel's errors.

    The text is for the operator. A host shows its clients only `code`, `status` and `public`.
    """

    code = "internal_error"
    status = 500
    public = "The server could not complete the request."


class UsageError(RoundelError, ValueError):
    """The program used Roundel in a way that cannot work."""


class UnknownPriceError(UsageError):
    """A `CostBudget` met a model whose price is not known."""

    code = "price_unknown"


class MissingExtraError(RoundelError, ImportError):
    """A feature needs an extra that is not installed."""


class ToolError(RoundelError):
    """Raise this in a tool to tell the model what went wrong. No other exception's text reaches it."""


class Blocked(ToolError):
    """Raise this in a `Guard`'s check to stop the text. `words` are shown to the user in its place."""

    code = "blocked"
    status = 400

    def __init__(self, words: str) -> None:
        super().__init__(words)
        self.words = words
        self.public = words


class OutputError(RoundelError):
    """The model's answer never matched the requested type."""

    code = "invalid_output"
    status = 502
    public = "The model's answer did not have the requested form."


class LimitError(RoundelError):
    """A run reached one of its limits. A host's client is told the name of that `limit`."""

    code = "run_limit"
    public = "The run reached one of its limits."

    def __init__(self, message: str, *, limit: str | None = None) -> None:
        super().__init__(message)
        if limit:
            self.public = f"The run reached one of its limits ({limit})."


class BusyError(RoundelError):
    """Work was not begun, because its caller's turn did not come within `Limits.queue_seconds`."""

    code = "server_busy"
    status = 503

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.public = message


class ProviderError(RoundelError):
    """The model's server failed. `upstream_status` is its HTTP status, if it sent one."""

    code = "provider_error"
    status = 502
    public = "The model could not answer."

    def __init__(self, message: str, *, upstream_status: int | None = None) -> None:
        super().__init__(message)
        self.upstream_status = upstream_status


class ProviderConnectionError(ProviderError):
    """The model's server could not be reached, went silent, or stopped before its reply ended."""

    public = "The connection to the model failed, or broke off before its answer ended."


class ProviderTimeoutError(ProviderConnectionError):
    """The model's server took too long to connect or to answer."""

    code = "provider_timeout"
    status = 504
    public = "The model took too long to answer."


class ProviderAuthError(ProviderError):
    """The provider refused the key, or does not let it use this model."""

    code = "provider_auth"
    public = "The model's provider refused this server's key."


class ProviderQuotaError(ProviderError):
    """The account's credit or spending limit is used up, so waiting will not help."""

    code = "provider_quota"
    public = "The account with the model's provider has no credit left."


class ProviderRateLimitError(ProviderError):
    """The provider asks for fewer requests or tokens for now."""

    code = "provider_rate_limit"
    status = 503
    public = "The model has too many requests right now. Try again soon."


class AttachmentRefusedError(ProviderError):
    """The provider refused the request because of an attachment in it: one that is faulty or too large, say."""

    code = "attachment_refused"
    status = 400
    public = "The model could not read an attachment."


class RemoteAgentError(ProviderError):
    """A remote agent failed, could not be reached, or stopped before its run ended. `remote_code` is its own code."""

    code = "remote_agent_error"
    public = "A remote agent could not answer."

    def __init__(self, message: str, *, upstream_status: int | None = None, remote_code: str | None = None) -> None:
        super().__init__(message, upstream_status=upstream_status)
        self.remote_code = remote_code


class ContextOverflowError(ProviderError):
    """The conversation does not fit the model's context."""

    code = "context_overflow"
    status = 400
    public = "The conversation is too long for the model."


class ConversationExpiredError(ProviderError):
    """The provider no longer holds the conversation that the request continued."""


class EmptyReplyError(ProviderError):
    """The model answered with nothing."""

    code = "empty_reply"
    public = "The model gave an empty reply."


class StoreError(RoundelError):
    """The session store cannot be used."""

    code = "store_unavailable"
    status = 503
    public = "Conversations cannot be read or saved right now."


class SessionBusyError(RoundelError):
    """Another run holds the conversation. That run has the id `run_id`, and `cancelling` says it was asked to stop."""

    code = "thread_busy"
    status = 409
    public = "Another run is using this thread."

    def __init__(self, *, cancelling: bool = False, run_id: str | None = None) -> None:
        super().__init__(self.public)
        self.cancelling = cancelling
        self.run_id = run_id


class SessionDeletedError(RoundelError):
    """The conversation was deleted, and its id cannot be used again."""

    code = "thread_deleted"
    status = 410
    public = "This thread was deleted."


class LeaseLostError(RoundelError):
    """The conversation was deleted or taken over, so this run may no longer write to it."""

    code = "lease_lost"
    status = 409
    public = "The thread was deleted or taken over by another run."


class RunError(RoundelError):
    """A hosted run gave no response: it was cancelled, or it failed on another worker or in an earlier attempt.

    `code` is the one that a client would see, or "cancelled".
    """

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.public = message


class RequestError(RoundelError):
    """Refuses a hosted request. Unlike other errors, its message is shown to the client."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.public = message


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, so that its absence names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. Install Roundel with its '{extra}' extra, from where you got it: "
            f'pip install "/path/to/roundel[{extra}]".'
        ) from error
