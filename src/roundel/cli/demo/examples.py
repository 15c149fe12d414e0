"""A made-up conversation that shows the embedded model when to use the desk's tools. Larger models need none."""

from roundel import Message, ToolCall, ToolResult


def _talk(question: str, answer: str) -> list[Message]:
    return [Message("user", question), Message("assistant", answer)]


def _use(question: str, tool: str, number: int, result: str, answer: str | None = None) -> list[Message]:
    call = ToolCall(f"example_{tool}_{number}", tool, {"number": number})
    asked, answered = _talk(question, answer or result)
    return [asked, Message("assistant", [call]), Message("tool", [ToolResult(call.id, result)]), answered]


_LOOK, _REFUND = "look_up_order", "refund_order"
_REFUSED = "The call was not run: the user refused it."

EXAMPLES = [
    *_talk("Hey there", "Hello! How can I help you today?"),
    *_talk("Can I get a refund?", "Which order should I refund?"),
    *_use("57", _REFUND, 57, "Refunded $30 for order 57 (lamp)."),
    *_use("Where is order 57?", _LOOK, 57, "Order 57 (lamp, $30) is refunded."),
    *_talk("Thank you!", "You're welcome!"),
    *_use("status 315", _LOOK, 315, "Error: There is no order 315.", "Sorry, there is no order 315."),
    *_talk("What is the largest planet?", "Jupiter."),
    *_use("when does 6402 get here", _LOOK, 6402, "Order 6402 (kite, $12) is on a ship."),
    *_use("I want my money back for 6402", _REFUND, 6402, _REFUSED, "Okay, I did not refund order 6402."),
    *_talk("Where is my package?", "What is the order number?"),
    *_talk("I want to refund something", "Which order should I refund?"),
    *_talk("Never mind. How's it going?", "Very well, thanks for asking!"),
]
