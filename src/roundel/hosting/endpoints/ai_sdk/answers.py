"""Reads the message that a client continues: its answers to approvals, and what it shows."""

from roundel.agents.resumes import load_records, output_after
from roundel.content.approvals import Answer
from roundel.content.messages import Message
from roundel.hosting.endpoints.reconcile import rest_of_turn
from roundel.protocols.ai_sdk.asks import INPUT, Ask, Verdict, approval_of
from roundel.protocols.ai_sdk.chunks import Shown
from roundel.protocols.ai_sdk.request import UIMessage, UIPart
from roundel.sessions.approvals import ApprovalRecord
from roundel.sessions.session import Session


def _last_step(message: UIMessage) -> int:
    """The index of the part that begins its last step."""
    starts = (index for index, part in enumerate(message.parts) if part.type == "step-start")
    return max(starts, default=0)


async def read_answers(session: Session, message: UIMessage) -> tuple[list[Answer], Shown]:
    """The answers to approvals in the message that a client continues, and what that message shows.

    An answer in any other message does not count: the user has spoken since, and is asked again.
    """
    shown = Shown(message.id)
    last_step = _last_step(message)
    still_open = {approval.id for approval in session.approvals}
    answers: dict[str, Answer] = {}
    for index, part in enumerate(message.parts):
        if part.tool_call_id is None:
            continue
        if not part.has_outcome:
            shown.open_calls.add(part.tool_call_id)
        if not part.provider_executed:
            shown.left_to_client.add(part.tool_call_id)
            if part.has_outcome and index >= last_step:
                shown.client_results.append(part)
        ask = _read_ask(part, part.tool_call_id)
        if ask is None:
            continue
        ask.is_in_last_step = index >= last_step
        answer = _read_answer(part, ask.approval_id)
        # A value stays on its part for good, so an old one is not an answer.
        is_current = ask.is_in_last_step or ask.approval_id in still_open
        if part.has_outcome and not (answer and is_current):
            continue
        shown.asks[ask.part_id] = ask
        if answer:
            answers[answer.id] = answer
    await load_records(session, answers)
    for ask in shown.asks.values():
        record = session.contents.approvals.get(ask.approval_id)
        if record and record.approval.call:
            ask.call_id = record.approval.call.id
        ask.verdict = _verdict(answers.get(ask.approval_id), record)
    return list(answers.values()), shown


def _read_ask(part: UIPart, part_id: str) -> Ask | None:
    if part.type == f"tool-{INPUT}" or (part.approval and part.approval.id == part_id):
        return Ask(approval_of(part_id), part_id, None, has_own_part=True)
    if part.approval:
        return Ask(part.approval.id, part_id, None, has_own_part=False)
    return None


def _read_answer(part: UIPart, approval_id: str) -> Answer | None:
    approval = part.approval
    if part.state == "approval-responded" and approval and approval.approved is not None:
        return Answer(approval_id, approval.approved, approval.reason)
    if part.type != f"tool-{INPUT}" or part.provider_executed:
        return None
    if part.state == "output-available":
        return Answer(approval_id, True, value=part.output)
    if part.state == "output-error":
        return Answer(approval_id, False, part.error_text)
    return None


def _verdict(answer: Answer | None, record: ApprovalRecord | None) -> Verdict:
    if answer is None:
        return Verdict.UNANSWERED
    if record is None or not _counts(answer, record):
        return Verdict.VOID
    return Verdict.APPROVED if answer.approved else Verdict.REFUSED


def _counts(answer: Answer, record: ApprovalRecord) -> bool:
    """Whether the answer can still be taken, or was taken before."""
    if record.answer:
        return record.answer.approved == answer.approved
    if record.is_waiting:
        return not record.approval.expired
    return bool(record.resumed_in)


def earlier_output(session: Session, message: UIMessage, answers: list[Answer]) -> list[Message]:
    """If the client's answers or results were sent before, the stored messages that followed them."""
    if answers:
        return output_after(session, [answer.id for answer in answers])
    last_calls = {part.tool_call_id for part in message.parts[_last_step(message) :]}
    for stored in reversed(session.history.branch):
        if any(call.id in last_calls for call in stored.tool_calls):
            return rest_of_turn(session, stored.id)
    return []


def lacking(message: UIMessage, stored: list[Message]) -> list[Message]:
    """The stored messages that the client's message lacks. Its steps have no ids, so they are matched by content."""
    texts = {part.text for part in message.parts if part.type == "text"}
    call_ids = {part.tool_call_id for part in message.parts}

    def is_shown(step: Message) -> bool:
        calls = step.tool_calls
        if calls:
            return calls[0].id in call_ids
        return step.text in texts

    return [each for each in stored if each.role != "assistant" or not is_shown(each)]
