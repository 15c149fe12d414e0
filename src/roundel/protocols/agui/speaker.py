"""Builds the messages of a remote agent, or of one of its subagents.

A remote's ids may repeat from run to run, so everything gets a new id here. What must go back to the remote, its own
id and any encrypted value, is kept as an `origin`: in `opaque` for a part, and in `origins` for a message.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeAlias

from msgspec import convert, structs

from roundel.chat import updates as u
from roundel.chat.builder import Draft, ReplyBuilder, parse_arguments
from roundel.chat.exchange import Request
from roundel.content.messages import FinishReason, Media, Message, Text, ToolResult
from roundel.protocols.agui.incoming import ListedCall, ListedMessage, log
from roundel.protocols.agui.messages import InputPart, Json, read_part
from roundel.protocols.citations import read_citations

_NO_HISTORY = Request(())
_KNOWN_PARTS = ("text", "image", "audio", "video", "document", "binary")
_KNOWN_SOURCES = ("data", "url", "file")
_REVISED = u.Notice("revised", "The agent took back or changed some of what it had written.")

Said: TypeAlias = tuple[str, list[tuple[str, str, object]]]
"""A text, and calls with their ids, names and arguments."""


@dataclass
class Ids:
    """What a run knows of the remote's ids. `calls` maps them to ours, and `entities` to their origins."""

    provider: str
    calls: dict[str, str]
    origins: dict[str, Json] = field(default_factory=dict)
    entities: dict[str, Json] = field(default_factory=dict)

    def new_origin(self, remote_id: str) -> Json:
        self.entities[remote_id] = {"id": remote_id}
        return self.entities[remote_id]


@dataclass
class Reply:
    """An assistant message that is arriving. Reasoning comes first, before the remote has named the message."""

    builder: ReplyBuilder
    id: str | None = None
    origin: Json = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    thoughts: list[Draft] = field(default_factory=list)
    calls: dict[str, Draft] = field(default_factory=dict)
    open_items: int = 0
    cut_short: FinishReason = "stop"

    def write(self, delta: str) -> None:
        self.text.append(delta)
        self.builder.text(delta)

    def mark(self, metadata: Json | None) -> None:
        """Keep the remote's metadata, in which a Roundel host says that an answer is not whole."""
        merge_metadata(self.origin, metadata)
        if metadata and metadata.get("cutShort") in ("length", "refusal"):
            self.cut_short = metadata["cutShort"]


class Speaker:
    """Holds each reply back until a tool's result or the end of the run, since a snapshot may still revise it.

    Its text is emitted at once. Only its `MessageDone`, on which it is stored, waits.
    """

    def __init__(self, ids: Ids, emit: u.Emit, *, is_subagent: bool = False) -> None:
        self.emit = emit
        self.replies: list[Reply] = []
        self.messages: list[Message] = []
        self._ids = ids
        self._is_subagent = is_subagent
        self._final: set[str] = set()  # the remote's ids of the messages and calls that are done
        self._answered: set[str] = set()

    def note_sent(self, transcript: Sequence[Json]) -> None:
        """Note the turn so far, which a snapshot will repeat. Earlier turns' ids may be used again."""
        for entry in reversed(transcript):
            self._final.add(entry["id"])
            self._final.update(call["id"] for call in entry.get("toolCalls", ()))
            if entry["role"] == "tool":
                self._answered.add(entry["toolCallId"])
            elif entry["role"] == "user":
                return

    def reply(self, id: str | None, *, or_latest: bool = False) -> Reply:
        """The held message with this id, or else a new one. With `or_latest`, the latest serves if none has the id."""
        reply = next((each for each in reversed(self.replies) if each.id == id), None)
        if reply is None and self.replies and (self.replies[-1].id is None or or_latest):
            reply = self.replies[-1]
        if reply is None:
            reply = Reply(ReplyBuilder(_NO_HISTORY, self.emit, self._ids.provider))
            self.replies.append(reply)
        if reply.id is None and id is not None:
            reply.id = id
            reply.origin = self._ids.new_origin(id)
            self._ids.origins[reply.builder.message_id] = reply.origin
        return reply

    def start_thought(self, id: str) -> tuple[Reply, Draft]:
        reply = self.reply(None)
        draft = reply.builder.reasoning(new=True)
        draft.opaque = self._ids.new_origin(id)
        reply.thoughts.append(draft)
        return reply, draft

    def start_call(self, id: str, name: str, message_id: str | None) -> tuple[Reply, Draft]:
        """A new call, or a held one that is opened again."""
        for reply in self.replies:
            if id in reply.calls and reply.calls[id].name == name:
                return reply, reply.calls[id]
        self._answered.discard(id)
        reply = self.reply(message_id or id, or_latest=not message_id)
        draft = reply.builder.call(name)
        draft.opaque = self._ids.new_origin(id)
        reply.calls[id] = draft
        self._ids.calls[id] = draft.id
        return reply, draft

    def add_result(self, call_id: str, content: str | list[Json], message_id: str | None, *, failed: bool) -> None:
        """A result is final at once, and so is all that came before it: a tool that ran must not be forgotten."""
        if not self._is_subagent and call_id not in self._ids.calls:
            return
        self.release()
        parts = [Text(content)] if isinstance(content, str) else self._read_parts(content)
        text = "\n".join(part.text for part in parts if type(part) is Text)
        media = tuple(part for part in parts if type(part) is Media)
        message = Message("tool", [ToolResult(self._ids.calls.get(call_id, call_id), text, failed, media)])
        origin = self._ids.new_origin(message_id) if message_id else {}
        if any(part.data is None for part in media):
            origin["content"] = content  # with the names of the providers that hold its files
        if origin:
            self._ids.origins[message.id] = origin
        self._answered.add(call_id)
        self._done(message)

    def _read_parts(self, content: list[Json]) -> list[Text | Media | None]:
        parts = []
        for given in content:
            if _is_from_a_later_version(given):
                log.warning("A part of an unknown kind was left out of a remote agent's result.")
                continue
            part = read_part(convert(given, InputPart))
            if type(part) is Media and part.data is None:
                # It is the remote's alone. Another model would fetch any URL, or open any file under our own key.
                part = structs.replace(part, provider=self._ids.provider)
            parts.append(part)
        return parts

    def release(self, *, keep: int = 0) -> None:
        """Finish the held replies, up to the first that has something open, and all but the last `keep`."""
        while len(self.replies) > keep and not self.replies[0].open_items:
            reply = self.replies.pop(0)
            self._final.update(reply.calls)
            if reply.id:
                self._final.update([reply.id, reply.origin["id"]])
            for citation in read_citations(reply.origin.get("metadata", {}).get("citations")):
                reply.builder.cite(citation)
            for message in reply.builder.finish(reply.cut_short).messages:
                self._done(message)

    def _done(self, message: Message) -> None:
        self.messages.append(message)
        self.emit(u.MessageDone(message))

    def abandon(self) -> None:
        """Drop the replies that a failed run left open, and those with calls, which must not be run."""
        self._forget_calls(self.replies)
        self.replies = [reply for reply in self.replies if not reply.open_items and not reply.calls]

    def _forget_calls(self, replies: Sequence[Reply]) -> None:
        """A result that comes for one of them is then left out too."""
        for reply in replies:
            for id in reply.calls:
                self._ids.calls.pop(id, None)

    def restate(self, snapshot: Sequence[ListedMessage]) -> None:
        """Make the held replies what a snapshot says that they are. One that is still being written is left alone."""
        writing = [reply for reply in self.replies if reply.open_items]
        self.replies = [reply for reply in self.replies if not reply.open_items]
        entries = [entry for entry in self._news(snapshot, writing) if _says_something(entry)]
        kept_replies, kept_entries = self._agreement(entries)
        dropped = self.replies[kept_replies:]
        del self.replies[kept_replies:]
        entries = entries[kept_entries:]

        if any(reply.text or reply.calls for reply in dropped):
            self.emit(_REVISED)
        # Most remotes do not track their reasoning, so a snapshot that has none does not take it back.
        if all(entry.role != "reasoning" for entry in entries):
            self._keep_thoughts(dropped)
        self._forget_calls(dropped)
        for entry in entries:
            self._add_entry(entry)
        self.replies += writing

    def _keep_thoughts(self, dropped: Sequence[Reply]) -> None:
        for reply in dropped:
            for thought in reply.thoughts:
                _, copy = self.start_thought(thought.opaque["id"])
                copy.opaque.update(thought.opaque)
                copy.pieces = thought.pieces

    def _news(self, snapshot: Sequence[ListedMessage], writing: list[Reply]) -> Sequence[ListedMessage]:
        """The end of a snapshot, after all that was sent or is done, and less what is still being written."""
        held = {id for reply in (*self.replies, *writing) for id in (reply.id, *reply.calls)}

        def is_held(entry: ListedMessage) -> bool:
            return entry.role == "assistant" and not held.isdisjoint(_ids_in(entry))

        def is_final(entry: ListedMessage) -> bool:
            if entry.role == "tool":  # some remotes give a result another id here
                return entry.tool_call_id in self._answered
            return not is_held(entry) and not self._final.isdisjoint(_ids_in(entry))

        news = _after_last(snapshot, is_final)
        # A remote may hold more of the thread than was sent, or hold what was sent under other ids.
        first_held = next((index for index, entry in enumerate(news) if is_held(entry)), len(news))
        news = [*_after_last(news[:first_held], lambda entry: entry.role == "user"), *news[first_held:]]
        unfinished = {id for reply in writing for id in (reply.id, *reply.calls)}
        return [entry for entry in news if unfinished.isdisjoint(_ids_in(entry))]

    def _agreement(self, entries: Sequence[ListedMessage]) -> tuple[int, int]:
        """How many of the held replies, and how many of the entries, say the same from the start."""
        held = list(takewhile(lambda reply: reply.id, self.replies))
        before_results = takewhile(lambda entry: entry.role != "tool", entries)
        places = [place for place, entry in enumerate(before_results) if entry.role == "assistant"]
        agreed = 0
        for reply, place in zip(held, places, strict=False):
            if _said_by([reply]) != _said_in([entries[place]]):
                break
            reply.origin.update(_origin_of(entries[place]))
            agreed += 1
        # A remote may group the same text and calls into other messages than it streamed.
        if places and _said_by(held) == _said_in([entries[place] for place in places]):
            return len(held), places[-1] + 1
        if not agreed:
            return 0, 0
        return agreed, places[agreed - 1] + 1

    def _add_entry(self, entry: ListedMessage) -> None:
        if entry.role == "tool":
            content = entry.content if isinstance(entry.content, str | list) else ""
            self.add_result(entry.tool_call_id or "", content or entry.error or "", entry.id, failed=bool(entry.error))
        elif entry.role == "reasoning":
            _, thought = self.start_thought(entry.id)
            thought.opaque.update(_origin_of(entry))
            thought.pieces.append(_text_in(entry))
        else:
            reply = self.reply(entry.id)
            reply.origin.update(_origin_of(entry))
            reply.mark(entry.metadata)
            reply.write(_text_in(entry))
            for call in entry.tool_calls or ():
                holder, draft = self.start_call(call.id, call.function.name, entry.id)
                draft.opaque.update(_origin_of(call))
                holder.builder.arguments(draft, call.function.arguments)


def merge_metadata(origin: Json, metadata: Json | None) -> None:
    """Add to an origin's metadata. A later value of a key replaces an earlier one."""
    if metadata:
        origin.setdefault("metadata", {}).update(metadata)


def _after_last(entries: Sequence[ListedMessage], fits: Callable[[ListedMessage], bool]) -> Sequence[ListedMessage]:
    last = max((index for index, entry in enumerate(entries) if fits(entry)), default=-1)
    return entries[last + 1 :]


def _ids_in(entry: ListedMessage) -> list[str]:
    return [entry.id, *(call.id for call in entry.tool_calls or ())]


def _origin_of(entry: ListedMessage | ListedCall) -> Json:
    origin = {"id": entry.id}
    if entry.encrypted_value:
        origin["encryptedValue"] = entry.encrypted_value
    return origin


def _text_in(entry: ListedMessage) -> str:
    return convert(entry.content or "", str)


def _says_something(entry: ListedMessage) -> bool:
    """A remote does not speak for the user or the operator."""
    if entry.role == "assistant":
        return bool(entry.content or entry.tool_calls)
    return entry.role in ("tool", "reasoning")


def _said_by(replies: Sequence[Reply]) -> Said:
    text = "".join(piece for reply in replies for piece in reply.text)
    calls = [(id, call.name, _value_of("".join(call.pieces))) for reply in replies for id, call in reply.calls.items()]
    return text, calls


def _said_in(entries: Sequence[ListedMessage]) -> Said:
    calls = [call for entry in entries for call in entry.tool_calls or ()]
    text = "".join(map(_text_in, entries))
    return text, [(call.id, call.function.name, _value_of(call.function.arguments)) for call in calls]


def _value_of(arguments: str) -> object:
    """Arguments that are written again may be spaced differently."""
    value = parse_arguments(arguments.strip() or "{}")
    return arguments if value is None else value


def _is_from_a_later_version(part: Json) -> bool:
    source = part.get("source")
    if isinstance(source, dict) and isinstance(source.get("type"), str) and source["type"] not in _KNOWN_SOURCES:
        return True
    return isinstance(part.get("type"), str) and part["type"] not in _KNOWN_PARTS
