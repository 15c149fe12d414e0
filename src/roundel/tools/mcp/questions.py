"""An MCP server's questions to the user (elicitation), as approvals."""

import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, structs

from roundel._util import new_id
from roundel.content.approvals import Answer, Approval
from roundel.errors import ToolError, needs_extra
from roundel.tools.context import Paused
from roundel.tools.mcp.content import schema_problem

with needs_extra("mcp"):
    import mcp_types as types

_NOT_VALID = "\n\nThat answer is not valid: "


class Question(Struct):
    """One question, and what the server will be told once there is an answer."""

    approval: Approval
    is_form: bool
    action: str | None = None
    content: dict[str, Any] | None = None

    def take(self, answer: Answer | None) -> None:
        approval = self.approval
        if approval.expired:
            self.action = "cancel"
        elif answer is None:
            return
        elif not answer.approved:
            self.action = "decline"
        elif approval.schema is None:
            self.action = "accept"
            self.content = {} if self.is_form else None
        else:
            self._take_value(answer.value, approval.schema)

    def _take_value(self, value: Any, schema: dict[str, Any]) -> None:
        """Accept a valid value. For any other, ask again and say what is wrong."""
        problem = _problem_with(value, schema)
        if problem:
            message = (self.approval.message or "").partition(_NOT_VALID)[0]
            self.approval = structs.replace(self.approval, id=new_id(), message=f"{message}{_NOT_VALID}{problem}")
        else:
            self.action = "accept"
            self.content = value


def _problem_with(value: Any, schema: dict[str, Any]) -> str | None:
    problem = schema_problem(schema, value)
    if problem:
        return problem
    try:
        types.ElicitResult(action="accept", content=value)
    except ValueError:
        return "it must be an object of plain values."
    return None


def question_from(server: str, params: types.ElicitRequestParams, expires_in: float | None) -> Question:
    """A server's question for the user, who is always shown which server asks, and the whole of any URL."""
    message = f"{server} asks: {params.message}"
    schema = None
    if isinstance(params, types.ElicitRequestURLParams):
        if urlsplit(params.url).scheme not in ("http", "https"):
            raise ToolError("The tool's server asked the user to open something that is not a web page.")
        message += f"\n\n{params.url}"
    elif params.requested_schema.get("properties"):
        schema = dict(params.requested_schema)
    expires_at = None if expires_in is None else time.time() + expires_in
    return Question(Approval(message=message, schema=schema, expires_at=expires_at), params.mode == "form")


def take_answers(questions: Mapping[str, Question], answers: Sequence[Answer]) -> None:
    by_id = {answer.id: answer for answer in answers}
    for question in questions.values():
        if question.action is None:
            question.take(by_id.get(question.approval.id))


def responses_to(questions: Mapping[str, Question]) -> dict[str, types.ElicitResult]:
    """What to tell the server. Raises `Paused` while any question is unanswered."""
    unanswered = [question.approval for question in questions.values() if question.action is None]
    if unanswered:
        raise Paused(unanswered)
    return {
        key: types.ElicitResult.model_validate({"action": question.action, "content": question.content})
        for key, question in questions.items()
    }
