"""What a run's readers are told besides its agent's updates, and all updates as JSON, for other workers."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct, field, json, structs

from roundel.chat import updates
from roundel.chat.exchange import Response
from roundel.chat.updates import SubagentUpdate, Update
from roundel.content.messages import Message
from roundel.sessions.runs import Ending


class Started(Update):
    """A run's first update. `note` is that of the endpoint `via`, which started it."""

    run_id: str
    via: str
    note: Any = None


class InputStored(Update):
    """What the run answers, as middleware let it through. Whoever sent it has no need of this."""

    messages: Sequence[Message]


class FromStore(Update):
    """The live updates are out of reach. Those that follow are rebuilt from the saved steps.

    With `is_midway`, the reader holds an unknown part of the run, and is also sent a `Transcript` at each step.
    """

    is_midway: bool


class StoredState(Update):
    """The thread's state, as its JSON."""

    data: Raw


class Transcript(Update):
    """The thread's messages as people see them. They replace whatever the reader has."""

    messages: Sequence[Message]


class Ended(Update):
    """A run's last update. `response` has its messages, also if it did not finish. `at` is Unix time."""

    ending: Ending
    response: Response[Any]
    at: float = field(default_factory=time.time)


class _Packed(Struct, array_like=True):
    """An update by the name of its class, inside the subagents with these ids."""

    kind: str
    fields: Raw
    subagents: list[str] = []


_KINDS: dict[str, type[Update]] = {
    kind.__name__: kind
    for kind in (*vars(updates).values(), Started, InputStored, FromStore, StoredState, Transcript, Ended)
    if isinstance(kind, type) and issubclass(kind, Update)
}
_decode_packed = json.Decoder(list[_Packed]).decode


def encode_updates(given: Sequence[Update]) -> bytes:
    return json.encode([_pack(update) for update in given])


def _pack(update: Update) -> _Packed:
    subagents = []
    while type(update) is SubagentUpdate:
        subagents.append(update.subagent_id)
        update = update.update
    if _KINDS.get(type(update).__name__) is not type(update):  # an application's own class keeps only its place
        update = Update()
    if type(update) is Ended:
        update = structs.replace(update, response=update.response.replace(value=None))
    return _Packed(type(update).__name__, Raw(json.encode(update)), subagents)


def decode_updates(data: bytes) -> list[Update]:
    decoded = []
    for packed in _decode_packed(data):
        update = json.decode(packed.fields, type=_KINDS.get(packed.kind, Update))
        for subagent_id in reversed(packed.subagents):
            update = SubagentUpdate(subagent_id, update)
        decoded.append(update)
    return decoded
