"""Sends a client what the thread has and it lacks, before its run begins."""

from collections.abc import Collection
from typing import NamedTuple

from roundel._util import on_thread
from roundel.agents.resumes import output_after
from roundel.chat.announcer import Announcer
from roundel.chat.updates import Update
from roundel.hosting.body import bulk_work
from roundel.hosting.endpoints.agui.reading import Asked
from roundel.hosting.endpoints.reconcile import rest_of_turn
from roundel.hosting.references import References
from roundel.protocols.agui.messages import RunInput
from roundel.runtime.updates import Transcript
from roundel.sessions.session import Session


class Opening(NamedTuple):
    """What a client is sent first, and the ids of the messages that it then has, which the run must not send again."""

    updates: list[Update]
    known_ids: Collection[str]


_NOTHING = Opening([], ())


async def catch_up(session: Session, given: RunInput, asked: Asked) -> Opening:
    """The turns that the client has not seen, or what followed the resume or tool result that it repeats.

    A client whose transcript is bulky is sent all of it, so that it holds references from then on.
    """
    history = session.history
    order = asked.order
    if asked.is_behind or asked.is_bulky:
        await session.load()
        transcript = Transcript([*history.visible(history.branch), *order.messages])
        return Opening([transcript], ())
    if given.resume:
        missed = output_after(session, [answer.id for answer in order.resume])
    elif not order.messages and given.messages and given.messages[-1].role == "tool":
        missed = rest_of_turn(session, given.messages[-1].id)
    else:
        return _NOTHING
    updates, known_ids = await repair_transcript(session, given)
    Announcer(updates.append).announce(message for message in missed if message.id not in known_ids)
    return Opening(updates, {*known_ids, *(message.id for message in missed)})


async def with_references(opening: list[Update], references: References, unsure: Collection[str]) -> list[Update]:
    """The opening as its client gets it. The `unsure` messages stay whole, since middleware may change them."""
    if not opening:
        return opening

    def shown(update: Update) -> Update:
        if type(update) is not Transcript:
            return references.in_updates([update])[0]
        messages = [each if each.id in unsure else references.in_transcript([each])[0] for each in update.messages]
        return Transcript(messages)

    if not any(type(update) is Transcript for update in opening):
        return list(references.in_updates(opening))
    return await on_thread(bulk_work, lambda: [shown(update) for update in opening])


async def repair_transcript(session: Session, given: RunInput) -> Opening:
    """A whole transcript, if the client has only part of some stored answer.

    Streaming that answer again would not do, since a client would append it to the part that it has.
    """
    history = session.history
    their_texts = {message.id: message.content or "" for message in given.messages}
    answers = (each for each in history.branch if each.role == "assistant" and each.id in their_texts)
    if all(their_texts[answer.id] == answer.text for answer in answers):
        return Opening([], their_texts.keys())
    await session.load()
    if any(each.role == "user" and each.id not in history.on_branch for each in given.messages):
        return Opening([], their_texts.keys())  # a transcript would delete that input
    return Opening([Transcript(history.visible(history.branch))], set(history.on_branch))
