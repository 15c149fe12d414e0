"""The end of a thread whose earlier messages have not been read."""

from collections.abc import Iterator, Sequence
from typing import Any

from roundel.content.messages import Message
from roundel.errors import UsageError


class RecentMessages(Sequence[Message]):
    """Serves what can be answered from the end alone. The rest raises, since a part must not pass for the whole."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages

    def __getitem__(self, index: Any) -> Any:
        start = index.start if isinstance(index, slice) else index
        stop = index.stop if isinstance(index, slice) else None
        is_from_the_back = start is not None and -len(self._messages) <= start < 0 and (stop is None or stop < 0)
        if not is_from_the_back:
            raise _not_read()
        return self._messages[index]

    def __reversed__(self) -> Iterator[Message]:
        yield from reversed(self._messages)
        raise _not_read()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise _not_read()


def _not_read() -> UsageError:
    return UsageError(
        "This thread is longer than its model's window, so only its end has been read. "
        "Call `await session.load()` before you use all of session.messages."
    )
