"""Picks out of a thread the messages that a tool's result reports."""

from collections.abc import Sequence

from roundel.chat.exchange import Response
from roundel.content.messages import Media, Message
from roundel.sessions.session import Session


def last_two_turns(session: Session) -> list[Message]:
    """The thread from the user's last message but one, as people see it."""
    history = session.history
    newest_first = []
    turns = 0
    for message in reversed(history.branch):
        newest_first.append(message)
        if _is_from_user(message):
            turns += 1
        if turns == 2:
            break
    return history.visible(newest_first[::-1])


def start_of_last_turn(messages: Sequence[Message]) -> int:
    """The index of the user's last message."""
    return max((index for index, message in enumerate(messages) if _is_from_user(message)), default=0)


def last_answer(session: Session) -> list[Message]:
    """All that has been said to the user since they last spoke."""
    messages = last_two_turns(session)
    return [message for message in messages[start_of_last_turn(messages) :] if _says_something(message)]


def unprompted(messages: Sequence[Message]) -> list[Message]:
    """What staff have said since the user last spoke, and what the agent has said to events."""
    found = []
    follows_event = False
    for message in messages[start_of_last_turn(messages) :]:
        if message.event:
            follows_event = True
        if _says_something(message) and (follows_event or is_by_staff(message)):
            found.append(message)
    return found


def answer_in(response: Response[object]) -> list[Message]:
    """The message that has the response's text, and those that have files."""
    said = [message for message in response.messages if _says_something(message)]
    last_with_text = None
    if response.text:
        last_with_text = next(message for message in reversed(said) if message.text)
    return [message for message in said if message is last_with_text or files_of(message)]


def is_by_staff(message: Message) -> bool:
    return bool(message.metadata and message.metadata.get("byStaff"))


def files_of(message: Message) -> list[Media]:
    return [part for part in message.parts if type(part) is Media]


def _is_from_user(message: Message) -> bool:
    return message.role == "user" and not message.event


def _says_something(message: Message) -> bool:
    return message.role == "assistant" and bool(message.text or files_of(message))
