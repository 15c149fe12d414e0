"""Opens a conversation as a store returned it."""

from collections.abc import Sequence

from roundel.content.messages import Message
from roundel.sessions.contents import Contents
from roundel.sessions.rows import StoredSession
from roundel.sessions.session import Session
from roundel.sessions.shelf import Shelf
from roundel.sessions.values import Lasts, Slot

_ASIDE = Slot("unrecorded", list[Message], Lasts.TURN)
"""The input and the steps of a live turn whose agent leaves its history to us, in the order of their keys."""
_FIRST_ASIDE = _ASIDE[0]


async def open_session(stored: StoredSession, shelf: Shelf) -> Session:
    """The conversation. Changes to it are saved only once it has a writer."""
    return Session._of(await Contents.open(stored, shelf))


def keep_aside(session: Session, messages: Sequence[Message]) -> None:
    """Save messages that are not yet in the history, in case the process dies. With none, forget those so far."""
    if not messages:
        if session.read(_FIRST_ASIDE) is not None:
            session.clear(_ASIDE)
    elif session.writer:
        start = f"#{_ASIDE.name}/"
        count = sum(name.startswith(start) for name in session.contents.values.current)
        session.write(_ASIDE[count], list(messages))
        session.save_soon()


def take_in_aside(session: Session) -> None:
    """Add to the history what a turn had kept aside."""
    count = 0
    while messages := session.read(_ASIDE[count]):
        session.add(messages)
        count += 1
    keep_aside(session, ())
