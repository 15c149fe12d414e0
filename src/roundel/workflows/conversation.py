"""A workflow's thread: what each of its agents is shown of it, and what they add to it."""

from collections.abc import Sequence

from msgspec import structs

from roundel.chat.updates import Emit, MessageDone
from roundel.content.messages import Media, Message, Text
from roundel.sessions.session import Session


class Conversation:
    """The thread, during one run of a workflow's function.

    The function sees the messages `seen`. `since` has those that earlier runs of this turn added, and `said` those of
    this run, by id. `later` is what the user said during a pause, if the agents are to hear it.
    """

    def __init__(
        self, session: Session, emit: Emit, seen: Sequence[Message], since: Sequence[Message], later: Sequence[Message]
    ) -> None:
        self.seen = seen
        self.later = later
        self.said: dict[str, Message] = {}
        self.replies: list[Message] = []  # what `speak` gave the function
        self._session = session
        self._emit = emit
        self._since = since
        self._seen_ids = {message.id for message in seen}

    def find(self, id: str) -> Message | None:
        """The message with this id, if an agent has said it in this turn."""
        return self.said.get(id) or next((message for message in self._since if message.id == id), None)

    def say(self, message: Message) -> None:
        """Store and emit one of the workflow's own messages. Given again in this run, it replaces the first."""
        if message.id in self.said:
            self.said[message.id] = message
        elif self._session.add_output(message):
            self.said[message.id] = message
            self._emit(MessageDone(message))

    def opening(self, agent: str | None, given: Sequence[Message], step: Session, step_id: str) -> list[Message]:
        """The first messages of an agent's step, made from those that the function has `given`.

        The agent sees its own calls and results, including this turn's, and only the words of other agents. The ids are
        the same in each run of the function, so the step's session takes each message only once.
        """
        messages = []
        end_of_thread = 0
        for place, message in enumerate(given):
            is_from_thread = message.id in self._seen_ids
            shown = _as_shown_to(agent, message) if is_from_thread else message
            if shown:
                messages.append(structs.replace(shown, id=f"{step_id}-{place}"))
            if is_from_thread:
                end_of_thread = len(messages)
        if end_of_thread:
            earlier = [each for each in self._calls_in_turn(agent) if each.id not in step.history.on_branch]
            messages[end_of_thread:end_of_thread] = _with_step_ids(earlier, step_id)
        return messages

    def unheard(self, step: Session, step_id: str) -> list[Message]:
        """Those of the `later` messages that this step's agent has not been sent."""
        if not self.later:
            return []
        sent = step.history.heard().union(step.history.on_branch)
        return [message for message in _with_step_ids(self.later, step_id) if message.id not in sent]

    def _calls_in_turn(self, agent: str | None) -> list[Message]:
        """This agent's calls and results in the current turn."""
        if not agent:
            return []
        in_turn = [*self._since, *self.said.values()]
        return [
            _as_own(agent, message) for message in in_turn if message.has_calls_or_results and is_by(agent, message)
        ]


def signed(agent: str | None, message: Message) -> Message:
    """The message with its author. If the agent is itself a pattern, that is "pattern/member"."""
    author = agent or message.author
    if agent and message.author not in (None, agent):
        author = f"{agent}/{message.author}"
    return structs.replace(message, author=author, audience=None)


def is_by(agent: str, message: Message) -> bool:
    """Whether this agent, or a member of it, wrote the message."""
    return message.author is not None and (message.author == agent or message.author.startswith(f"{agent}/"))


def _as_shown_to(agent: str | None, message: Message) -> Message | None:
    if message.author is None or message.role not in ("assistant", "tool"):
        return message
    if agent and is_by(agent, message):
        return _as_own(agent, message)
    words = [part for part in message.parts if type(part) in (Text, Media)]
    if len(words) == len(message.parts):
        return message
    if not words:
        return None
    return structs.replace(message, content=words, citations=())


def _as_own(agent: str, message: Message) -> Message:
    """An agent's message as it wrote it, before `signed`."""
    assert message.author is not None
    return structs.replace(message, author=message.author.removeprefix(f"{agent}/"))


def _with_step_ids(messages: Sequence[Message], step_id: str) -> list[Message]:
    return [structs.replace(message, id=f"{step_id}-{message.id}") for message in messages]
