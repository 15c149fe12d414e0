"""Encodes a run's updates as one client's stream, in either of OpenAI's formats."""

from collections.abc import Sequence

from roundel.chat.updates import Update
from roundel.protocols.openai.server_answer import AnswerWriter
from roundel.runtime.updates import Ended, FromStore


class AnswerStream:
    """Sends `writer`'s frames, apart from the first `skip`. Without `shows_steps`, it is given only the run's end."""

    def __init__(self, writer: AnswerWriter, *, shows_steps: bool, skip: int = 0) -> None:
        self._writer = writer
        self._shows_steps = shows_steps
        self._skip = skip
        self._is_midway = skip > 0
        self._sends_only_end = False

    def encode(self, updates: Sequence[Update]) -> bytes:
        writer = self._writer
        has_ended = False
        for update in updates:
            if type(update) is Ended:
                writer.end(update.ending, update.response)
                has_ended = True
            elif type(update) is FromStore:
                # Rebuilt events are numbered in another way, but the last one has the whole response.
                self._sends_only_end = self._is_midway
            elif self._shows_steps:
                writer.emit(update)
        frames = writer.take_frames()
        if self._sends_only_end:
            return b"".join(frames[-1:]) if has_ended else b""
        skipped = min(self._skip, len(frames))
        self._skip -= skipped
        return b"".join(frames[skipped:])
