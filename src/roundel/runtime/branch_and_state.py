"""Where a run begins: on which branch of its thread, and with whose state."""

from msgspec import Raw

from roundel.chat.updates import Emit
from roundel.runtime.order import Order
from roundel.runtime.turns import change_branch
from roundel.runtime.updates import StoredState
from roundel.sessions.session import Session
from roundel.sessions.state import EMPTY, is_same


async def take_branch_and_state(session: Session, order: Order, emit: Emit) -> None:
    """Move to the order's branch, and settle the state.

    A state that the client has changed replaces the thread's. One that it only echoes gives way to the branch's.
    """
    given = order.state_json
    is_echo = given is not None and is_same(given, session.state_json)
    if order.after is not None:
        await change_branch(session, order.after)
    if given is None:
        if order.wants_state:
            show_state(session, emit)
    elif not is_echo:
        session.contents.replace_state(given)
    elif not is_same(given, session.state_json):
        emit(StoredState(Raw(session.state_json)))


def show_state(session: Session, emit: Emit) -> None:
    """Send the thread's state, if it has one."""
    state = session.state_json
    if state != EMPTY:
        emit(StoredState(Raw(state)))
