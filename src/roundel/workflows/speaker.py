"""Makes the messages of one agent's step the workflow's own."""

from collections.abc import Collection, Sequence

from msgspec import structs

from roundel.chat.updates import (
    CallDelta,
    CallStarted,
    Emit,
    MessageDone,
    SubagentFinished,
    SubagentStarted,
    SubagentUpdate,
    Update,
)
from roundel.content.messages import Message, Part, Reasoning, ToolCall, ToolResult
from roundel.sessions.session import Session
from roundel.workflows.conversation import Conversation, signed


class Speaker:
    """Takes the updates of the agent that works in the session `step`, and emits them as the workflow's.

    Calls to the tools named in `hidden` are the function's business, and are left out. Other calls and their results
    are stored as they end. Words alone wait for the step's end, since the agent's middleware may replace them.
    """

    def __init__(
        self,
        agent: str | None,
        step: Session,
        step_id: str,
        conversation: Conversation,
        emit: Emit,
        hidden: Collection[str],
    ) -> None:
        self._agent = agent
        self._step = step
        self._step_id = step_id
        self._conversation = conversation
        self._emit = emit
        self._hidden_names = hidden
        self._hidden_ids: set[str] = set()
        self._held: list[Message] = []

    def catch_up(self) -> None:
        """Add the calls that the step has made and the thread lacks, so that no result arrives without its call."""
        history = self._step.history
        for message in history.visible(history.branch):
            own = self._as_own(message)
            if own and own.has_calls_or_results:
                self._conversation.say(own)

    def emit(self, update: Update) -> None:
        """The `Emit` for `run_child`, which marks all that it sends as a subagent's."""
        if type(update) is SubagentUpdate:
            self._pass_on(update.update)
        elif type(update) not in (SubagentStarted, SubagentFinished):
            self._emit(update)

    def end(self, answer: Sequence[Message]) -> None:
        """The agent has answered, through its middleware."""
        for message in answer:
            own = self._as_own(message)
            if own:
                self._conversation.say(own)

    def break_off(self) -> None:
        """The agent has paused, failed or been stopped. Keep those of its words that its own session has kept."""
        history = self._step.history
        held_ids = {message.id for message in self._held}
        self.end([message for message in history.visible(history.branch) if message.id in held_ids])

    def _pass_on(self, update: Update) -> None:
        if type(update) is MessageDone:
            self._on_message(update.message)
        elif type(update) is CallStarted and update.name in self._hidden_names:
            self._hidden_ids.add(update.call_id)
        elif type(update) is not CallDelta or update.call_id not in self._hidden_ids:
            self._emit(update)

    def _on_message(self, message: Message) -> None:
        own = self._as_own(message)
        if own is None:
            return
        self._held.append(own)
        if own.has_calls_or_results:
            for each in self._held:
                self._conversation.say(each)
            self._held.clear()

    def _as_own(self, message: Message) -> Message | None:
        """The message as the thread keeps it. None if nothing is left of it."""
        if message.role == "user" or message.id.startswith(self._step_id):  # the step's input
            return None
        self._hidden_ids.update(call.id for call in message.tool_calls if call.name in self._hidden_names)
        parts = [part for part in message.parts if not self._is_hidden(part)]
        if len(parts) == len(message.parts):
            return signed(self._agent, message)
        if all(type(part) is Reasoning for part in parts):
            return None
        return signed(self._agent, structs.replace(message, content=parts))

    def _is_hidden(self, part: Part) -> bool:
        if type(part) is ToolCall:
            return part.id in self._hidden_ids
        return type(part) is ToolResult and part.call_id in self._hidden_ids
