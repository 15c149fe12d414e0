"""Sends a client what the thread has and it lacks, before its run begins."""

from collections.abc import Collection

from roundel._util import on_thread
from roundel.agents.resumes import led_to
from roundel.chat.announcer import Announcer
from roundel.chat.updates import Update
from roundel.hosting.body import bulk_work
from roundel.hosting.endpoints.agui.reading import Asked
from roundel.hosting.endpoints.reconcile import rest_of_turn
from roundel.hosting.references import References
from roundel.protocols.agui.messages import RunInput
from roundel.runtime.updates import Transcript
from roundel.sessions.session import Session


async def catch_up(session: Session, given: RunInput, asked: Asked) -> tuple[list[Update], Collection[str]]:
    """The turns that the client has not seen, or what its repeated resume or tool result led to.

    A client whose transcript is bulky is sent all of it, so that it holds references from then on.

    Also the ids of the messages that it then has, if the run may say any of them again.
    """
    history, order = session.history, asked.order
    if asked.is_behind or asked.is_bulky:
        await session.load()
        return [Transcript([*history.visible(history.branch), *order.messages])], ()
    if given.resume:
        missed = led_to(session, [answer.id for answer in order.resume])
    elif not order.messages and given.messages and given.messages[-1].role == "tool":
        missed = rest_of_turn(session, given.messages[-1].id)
    else:
        return [], ()
    updates, has = await mend(session, given)
    Announcer(updates.append).announce(message for message in missed if message.id not in has)
    return updates, {*has, *(message.id for message in missed)}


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


async def mend(session: Session, given: RunInput) -> tuple[list[Update], Collection[str]]:
    """Before stored messages are sent again: what mends any that the client has half of, and the ids that it then has.

    A client would append a message that is streamed again to the copy that it has.
    """
    history = session.history
    theirs = {message.id: message.content or "" for message in given.messages}
    if not any(each.role == "assistant" and theirs.get(each.id, each.text) != each.text for each in history.branch):
        return [], theirs.keys()
    await session.load()
    if any(each.role == "user" and each.id not in history.on_branch for each in given.messages):
        return [], theirs.keys()  # a transcript would delete that input
    return [Transcript(history.visible(history.branch))], set(history.on_branch)
