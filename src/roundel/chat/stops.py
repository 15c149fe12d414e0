"""Stop sequences, for a model whose server takes none."""

import re
from typing import Any

from roundel.chat.builder import Draft, ReplyBuilder
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.content.messages import FinishReason


class StoppingBuilder(ReplyBuilder):
    """Ends the text before the request's first stop sequence. What may be the start of one is held back."""

    __slots__ = ("_held", "_pattern", "_stopped", "_stops")

    def __init__(self, request: Request, emit: Emit, provider: str | None = None, *, think_tags: bool = False) -> None:
        super().__init__(request, emit, provider, think_tags=think_tags)
        self._stops = [stop for stop in request.options.stop if stop]
        self._pattern = re.compile("|".join(map(re.escape, self._stops)) or "(?!)")
        self._held = ""
        self._stopped = False

    @property
    def started(self) -> bool:
        return super().started or self._stopped or bool(self._held)

    def text(self, delta: str) -> None:
        if self._stopped:
            return
        text = self._held + delta
        self._held = ""
        found = self._pattern.search(text)
        if found:
            self._stopped = True
            super().text(text[: found.start()])
            return
        safe = self._safe_length(text)
        super().text(text[:safe])
        self._held = text[safe:]

    def _safe_length(self, text: str) -> int:
        """How much of the text cannot be part of a stop sequence, whatever follows."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

    def _release(self) -> None:
        held = self._held
        self._held = ""
        super().text(held)

    def _open(self, draft: Draft) -> Draft:
        self._release()
        return super()._open(draft)

    def finish(self, reason: FinishReason = "stop", **details: Any) -> Response[Any]:
        self._release()
        return super().finish("stop" if self._stopped else reason, **details)
