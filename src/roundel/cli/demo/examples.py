"""A made-up conversation that shows the embedded model when to use the desk's tools. Larger models need none."""

from roundel import Approval, ChatClient, Message, ToolCall, ToolResult
from roundel.agents.late_calls import interim_result, outcome_event
from roundel.knowledge.citing import shown
from roundel.providers import client_for
from roundel.tools.sources import Source


def _talk(question: str, answer: str) -> list[Message]:
    return [Message("user", question), Message("assistant", answer)]


def _use(question: str, tool: str, number: int, result: str, answer: str | None = None) -> list[Message]:
    call = ToolCall(f"example_{tool}_{number}", tool, {"number": number})
    asked, answered = _talk(question, answer or result)
    return [asked, Message("assistant", [call]), Message("tool", [ToolResult(call.id, result)]), answered]


def _read(question: str, title: str, text: str) -> list[Message]:
    call = ToolCall(f"example_search_{title}", "search_help", {"query": question})
    found = shown("articles", [Source(number=1, document=title.lower(), title=title, text=text)]).text
    asked, answered = _talk(question, text)
    return [asked, Message("assistant", [call]), Message("tool", [ToolResult(call.id, found)]), answered]


def _refund_by_supervisor(number: int, result: str) -> list[Message]:
    call = ToolCall(f"example_{_REFUND}_{number}", _REFUND, {"number": number})
    waiting = interim_result(call, [Approval()])
    asked = _use(f"Refund order {number}", _REFUND, number, waiting.content, "I have asked a supervisor.")
    return [*asked, outcome_event(call, ToolResult(call.id, result), "example_outcome"), Message("assistant", result)]


_LOOK, _REFUND = "look_up_order", "refund_order"
_REFUSED = "The call was not run: the user refused it."
_ASK = "Sure. What is the order number?"

# The order matters: a small model leans towards whatever it saw last.
EXAMPLES = [
    *_talk("Can I get a refund?", _ASK),
    *_use("57", _REFUND, 57, "Refunded $30 for order 57 (lamp)."),
    *_use("Where is order 57?", _LOOK, 57, "Order 57 (lamp, $30) is refunded."),
    *_read("Do you sell gift cards?", "Gifts", "Gift cards come in $10 and $50."),
    *_talk("Thank you!", "You're welcome!"),
    *_use(
        "status 315", _LOOK, 315, "Error: There is no order 315.", "I can't find that order. What is the order number?"
    ),
    *_talk("What is the largest planet?", "Jupiter."),
    *_talk("Where is my other order?", _ASK),
    *_use("82 is broken, can I have a refund?", _REFUND, 82, _REFUSED, "Okay, I did not refund order 82."),
    *_talk("I want my money back", _ASK),
    *_read("What is your privacy policy?", "Privacy", "We never share your address with anyone."),
    *_refund_by_supervisor(731, "Refunded $240 for order 731 (desk)."),
    *_talk("Hey there", "Hello! How can I help you today?"),
    *_talk("How's it going?", "Very well, thanks for asking!"),
    *_use("Where is order 6402?", _LOOK, 6402, "Order 6402 (kite, $12) is on a ship."),
    *_use("Please refund it", _REFUND, 6402, "Refunded $12 for order 6402 (kite)."),
    *_use("when does 9 get here", _LOOK, 9, "Order 9 (pen, $5) is in Rome."),
    *_talk("Where's my order?", _ASK),
]

# After small talk the model tends to go on talking and make an order up. A needless call is the safer mistake.
TOOL_BIAS = 1.8


def desk_client(model: str) -> ChatClient:
    """The client for "provider:model". Only an embedded model is given the examples."""
    if model.partition(":")[0] != "local":
        return client_for(model)
    return client_for(model, examples=EXAMPLES, tool_bias=TOOL_BIAS, max_tokens=200)
