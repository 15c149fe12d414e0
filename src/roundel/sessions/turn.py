"""The one writer of a turn's history. What it stores is what middleware let through, in both directions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto

from msgspec import structs

from roundel.content.messages import Message, Part, Reasoning, Text
from roundel.sessions.entries import START
from roundel.sessions.history import History


class Stage(Enum):
    """How far a turn's input has come."""

    IN_MIDDLEWARE = auto()
    ON_ITS_WAY = auto()
    """With an agent that is about to store it, or with a delegating one, which may pass it on unseen."""
    WITH_AGENT = auto()
    """With an agent that leaves its history to us. It expects not to find its input there yet."""
    STORED = auto()


class Turn:
    """One request's way through an agent's middleware and back.

    An agent that saves its steps as they end calls `accept` and `produce`. For any other, all is added at the end, and
    meanwhile given to `keep_aside`, in case the process dies. `on_input` is told of the input once it is stored.
    """

    def __init__(
        self,
        history: History,
        given: Sequence[Message],
        keep_aside: Callable[[Sequence[Message]], None],
        on_input: Callable[[Sequence[Message]], None] | None,
    ) -> None:
        self.stage = Stage.ON_ITS_WAY
        self.showed_replaced_output = False
        self.replaced_saved_output = False
        self.streamed: dict[str, list[str]] = defaultdict(list)  # by id: what the agent told its middleware
        self.redacted_emit: object = None  # what the outermost middleware was given, if a `Redact` is around it
        self._history = history
        self._given = given
        self._received = given
        self._keep_aside = keep_aside
        self._on_input = on_input
        self._size_before = history.size
        self._answered: set[str] = set()  # the ids in the answer that the agent gave its middleware
        self._produced: dict[str, int] = {}  # positions by id
        self._held: dict[str, int] = {}  # those of them that people are not shown yet
        self._came_out: dict[str, Message] = {}

    @property
    def input(self) -> Sequence[Message]:
        """The input, as far in as it has come."""
        return self._received

    def arrive(self, messages: Sequence[Message] | None, stage: Stage) -> None:
        """The input has come one layer further in. `messages` is None if it went on without this session."""
        if self.stage is Stage.STORED:
            return
        self.stage = stage
        if messages is not None:
            self._received = messages
            if stage is Stage.WITH_AGENT:
                self._keep_aside(self._under_given_ids(messages))

    def accept(self, messages: Sequence[Message]) -> list[Message]:
        """Store the input as the agent received it, and return what was new."""
        if self.stage is Stage.STORED:
            return self._history.add(messages)
        self.stage = Stage.STORED
        self._keep_aside(())
        new = self._history.add(self._under_given_ids(messages))
        if messages is not self._given:
            self._note_unstored_input()
        if self._on_input:
            self._on_input(new or self._stored_earlier())
        return new

    def produce(self, message: Message) -> list[Message]:
        """Store one of the agent's messages. People are not shown it until it has come out through the middleware."""
        new = self._history.add([message])
        if new:
            self._produced[message.id] = self._history.head
            entry = self._history.reopen(self._history.head)
            entry.held += (message.id,)
            self._held[message.id] = self._history.head
        return new

    def revise(self, id: str, final: Message | None) -> None:
        """The middleware of an agent that is our model has changed or withdrawn a message that it had streamed."""
        position = self._produced[id]
        self._came_out[id] = final or _withdrawn(self._history.at(position))
        self._history.replace({position: self._came_out[id]})
        self.showed_replaced_output = True
        self.replaced_saved_output = True

    def note_answer(self, answer: Sequence[Message]) -> None:
        """The agent has given this answer to its middleware, which may replace any of it."""
        for message in answer:
            self._answered.add(message.id)
            position = self._history.on_branch.get(message.id, START)
            if position >= self._size_before and message.role != "user":
                self._produced[message.id] = position

    def come_out(self, message: Message, streamed: str | None) -> None:
        """The caller has been given a whole message, and before it the text `streamed`, if any."""
        own_stream = self.streamed.pop(message.id, None)
        if own_stream and streamed is not None and streamed != "".join(own_stream):
            message = _with_text(message, streamed)
        self._came_out[message.id] = message
        position = self._produced.get(message.id)
        if position is not None and _is_same(self._history.at(position), message):
            self._release(message.id)
        elif self.stage is Stage.WITH_AGENT:
            self._keep_aside([message])

    def end(self, answer: Sequence[Message], *, is_asking: bool, has_middleware: bool) -> None:
        """The turn gave this answer. With `is_asking`, it has a question for a person, and is not over."""
        if self.stage is Stage.IN_MIDDLEWARE and not is_asking:
            self.accept([structs.replace(message, audience="people") for message in self._received])
            self._history.add(structs.replace(message, audience="people") for message in answer)
            return
        returned = {message.id: message for message in answer}
        if self._agent_stored_nothing:
            self._store_late()
        elif self.stage is not Stage.STORED:
            self.accept(())
        changes = {}
        for position in self._produced.values():
            own = self._history.at(position)
            shown = self._came_out.get(own.id)
            if own.id in returned:
                kept = returned[own.id]
                if shown is not None and _is_same(kept, own):  # middleware may have changed only the stream
                    kept = shown
            elif own.has_calls_or_results:
                kept = shown or _unseen(own)
            elif shown is None or (has_middleware and (own.id in self._answered or not self._answered)):
                kept = _withdrawn(own)
            else:  # the agent itself left it out of its answer, after the caller had seen it
                kept = shown
            if not _is_same(kept, own):
                changes[position] = kept
            if shown and shown is not kept and shown.text not in ("", kept.text):
                self.showed_replaced_output = True
        self._settle(changes)
        if not returned.keys() <= self._history.on_branch.keys():
            self._history.add(answer)

    def break_off(self, *, was_cancelled: bool) -> None:
        """The turn gave no answer. What ran is kept, and what middleware had not let through is not."""
        if self._agent_stored_nothing:
            if self.stage is Stage.WITH_AGENT:
                self._store_late()
            elif not was_cancelled:  # one that was only stopped may be sent again, anywhere in a transcript
                self.accept(())
        elif self.stage is not Stage.STORED:
            self.accept(())
        changes = {}
        for position in self._produced.values():
            own = self._history.at(position)
            kept = self._came_out.get(own.id)
            is_answer = own.id in self._answered and not own.has_calls_or_results
            if is_answer and not was_cancelled:  # the agent had finished, so it was middleware that raised
                self.showed_replaced_output = kept is not None
                kept = None
            if kept is None:
                kept = _unseen(own) if own.has_calls_or_results else _withdrawn(own)
            if kept != own:
                changes[position] = kept
        self._settle(changes)

    @property
    def _agent_stored_nothing(self) -> bool:
        return self.stage is not Stage.STORED and self._history.size == self._size_before

    def _stored_earlier(self) -> list[Message]:
        """The input's messages that are on the branch, as it has them."""
        on_branch = self._history.on_branch
        return [self._history.at(on_branch[message.id]) for message in self._given if message.id in on_branch]

    def _store_late(self) -> None:
        self.accept(self._received)
        for message in self._came_out.values():
            if message.id in self._answered:
                self.produce(message)
            else:
                self._history.add([message])

    def _settle(self, changes: dict[int, Message]) -> None:
        if changes:
            self.replaced_saved_output = True  # even an unsaved message may have been saved as a step's result
            self._history.replace(changes)
        for id in list(self._held):
            self._release(id)

    def _release(self, id: str) -> None:
        position = self._held.pop(id, None)
        if position is not None:
            entry = self._history.reopen(position)
            place = entry.held.index(id)
            entry.held = entry.held[:place] + entry.held[place + 1 :]

    def _under_given_ids(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages under the ids that the client knows. Middleware that rebuilds one gives it a new id."""
        if messages is self._given or len(messages) != len(self._given):
            return messages
        given_ids = {message.id for message in self._given}
        passed_ids = {message.id for message in messages}
        renamed = []
        for given, message in zip(self._given, messages, strict=True):
            if message.role == given.role and message.id not in given_ids and given.id not in passed_ids:
                audience = message.audience or given.audience
                message = structs.replace(message, id=given.id, event=given.event, audience=audience)
            renamed.append(message)
        return renamed

    def _note_unstored_input(self) -> None:
        unstored = [message.id for message in self._given if message.id not in self._history.on_branch]
        if unstored:
            self._history.open_entry().heard += tuple(unstored)


def _is_same(one: Message, other: Message) -> bool:
    return one is other or one == other


def _with_text(message: Message, text: str) -> Message:
    others: list[Part] = [part for part in message.parts if type(part) is not Text]
    if not others:
        return structs.replace(message, content=text, citations=())
    thinking = [part for part in others if type(part) is Reasoning]
    rest = [part for part in others if type(part) is not Reasoning]
    words = [Text(text)] if text else []
    return structs.replace(message, content=[*thinking, *words, *rest], citations=())


def _unseen(message: Message) -> Message:
    """Calls and results that the caller was not given. The model must still know what ran."""
    return structs.replace(_with_text(message, ""), audience="model")


def _withdrawn(message: Message) -> Message:
    """What keeps the place of a message that is gone."""
    return Message(message.role, "", message.id, audience="nobody")
