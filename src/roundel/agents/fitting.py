"""Fits a conversation into a model's context, and remembers where it was cut. The stored history never changes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import ceil

from msgspec import Struct, structs

from roundel.chat.client import ChatClient
from roundel.chat.tokens import clipped, text_tokens
from roundel.content.messages import Message
from roundel.content.pairing import paired
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

SUMMARY_ID = "roundel-summary"
"""The id of a message that stands for what was cut."""


class HistoryLimit:
    """Middleware that never sends more than `max_tokens`, and calls `remember_cut` when it leaves messages out."""

    max_tokens: int


class _Cut(Struct, omit_defaults=True):
    """Requests begin with `standing`, and then with the message `first`.

    It holds for as long as the agent has this `limit`, and if the cut followed an overflow, this `model`.
    """

    first: str
    standing: list[Message]
    limit: int | None
    model: str | None = None


_CUT = Slot("cut", _Cut, Lasts.THREAD)


def limit_of(client: ChatClient) -> int | None:
    window = client.get_service(HistoryLimit)
    return window.max_tokens if window else None


async def check_cut(session: Session, client: ChatClient, model: str) -> None:
    """Before a run: forget a cut that no longer holds, and read what it had left out."""
    cut = session.read(_CUT)
    if cut and cut.first in session.history.on_branch and cut.limit == limit_of(client) and cut.model in (None, model):
        _move_horizon(session, cut)
        return
    session.write(_CUT, None)
    if session.root is session:
        if not session.history.is_whole:
            await session.load()
        session.contents.horizon = 0


def since_cut(session: Session) -> list[Message]:
    """The part of the current branch that a model may still be sent."""
    branch = session.history.branch
    cut = session.read(_CUT)
    if cut is None:
        return branch
    start = next((place for place in reversed(range(len(branch))) if branch[place].id == cut.first), None)
    if start is None:
        return branch
    return [*cut.standing, *branch[start:]]


def remember_cut(session: Session, sent: Sequence[Message], limit: int | None, model: str | None = None) -> None:
    """Let later requests begin where this one did, so that they and their host need not go over the rest."""
    on_branch = session.history.on_branch
    first = next((each for each in sent if each.role != "system" and each.id in on_branch), None)
    if first is None:
        return
    earlier = session.read(_CUT)
    before = [each for each in since_cut(session) if on_branch.get(each.id, -1) < on_branch[first.id]]
    standing = [each for each in before if each.role == "system"]
    standing += [each for each in sent if each.id == SUMMARY_ID]
    if earlier and not model:
        model = earlier.model
    cut = _Cut(first.id, standing, limit, model)
    session.write(_CUT, cut)
    _move_horizon(session, cut)


def _move_horizon(session: Session, cut: _Cut) -> None:
    if session.root is session:
        session.contents.horizon = session.history.entry_of(session.history.on_branch[cut.first])


class Blocks:
    """A request's messages in blocks: a message and the results of its calls, which stay or go together.

    A `standing` block is no part of the history: a system message, or what was added for this run. Those, the last
    user message and the last block always stay. A long thread has many blocks, so each is only a number.
    """

    def __init__(self, given: Sequence[Message], session: Session | None, count: Callable[[Message], int]) -> None:
        messages = paired(given)
        starts = [place for place, message in enumerate(messages) if message.role != "tool"]
        heads = [messages[place] for place in starts]
        self.heads = heads  # the first message of each block
        self._all = messages
        self._starts = [*starts, len(messages)]
        self._sums = [0, *accumulate(map(count, messages))]  # the tokens before each message

        self.standing = {index for index, head in enumerate(heads) if head.role == "system"}
        if session:
            stored = session.history.on_branch
            self.standing |= {index for index, head in enumerate(heads) if head.id not in stored}
        questions = (i for i in reversed(range(len(heads))) if heads[i].begins_turn and i not in self.standing)
        self._question = next(questions, -1)
        self._staying = sorted({*self.standing, self._question, len(heads) - 1} - {-1})

    def block(self, index: int) -> list[Message]:
        return self._all[self._starts[index] : self._starts[index + 1]]

    def tokens(self, index: int) -> int:
        return self._sums[self._starts[index + 1]] - self._sums[self._starts[index]]

    def _saved_by(self, cut: int) -> int:
        return self._sums[self._starts[cut]] - sum(self.tokens(index) for index in self._staying if index < cut)

    def cut_for(self, room: int) -> int:
        """How many blocks to pass over so that the rest fits, and begins with a user message."""
        heads = self.heads
        excess = self._sums[-1] - room
        if excess <= 0:
            return 0
        # In steps, so that the request begins the same way for several turns and providers' prompt caches hit.
        step = max(1, room // 4)
        excess = ceil(excess / step) * step
        least = bisect_left(range(len(heads)), excess, key=self._saved_by)
        for cut in range(least, len(heads)):
            if cut > self._question or heads[cut].role == "user":
                return cut
        return len(heads) - 1

    def messages(self, cut: int, room: int) -> list[Message]:
        """What is left after the cut. If even that is too long, its tool results are shortened."""
        messages = [message for index in self._staying if index < cut for message in self.block(index)]
        messages += self._all[self._starts[cut] :]
        excess = self._sums[-1] - self._saved_by(cut) - room
        sizes = sorted(text_tokens(result.content) for m in messages for result in m.tool_results)
        if excess <= 0 or not sizes:
            return messages
        left = sum(sizes) - excess
        while len(sizes) > 1 and sizes[0] * len(sizes) <= left:  # short results stay whole, and the long ones share
            left -= sizes.pop(0)
        return with_short_results(messages, max(left // len(sizes), 50))


def with_short_results(messages: Sequence[Message], tokens: int) -> list[Message]:
    """The messages, with the middle left out of each tool result that is longer than `tokens`."""
    shortened = []
    for message in messages:
        if message.role == "tool":
            results = [structs.replace(each, content=clipped(each.content, tokens)) for each in message.tool_results]
            message = structs.replace(message, content=results)
        shortened.append(message)
    return shortened
