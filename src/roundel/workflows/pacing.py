"""Hands results to parallel branches one at a time, so that their race can be run again."""

import asyncio
from collections import deque

CALM_TURNS = 10
"""Turns of the event loop. A result takes two to climb out of each `gather`, `TaskGroup` or `wait_for`."""


class Pacer:
    """Lets a branch go on only once the others have finished reacting to the result before.

    Otherwise who gets to their next step first would depend on how close together two results came in, which a
    replay cannot know.
    """

    def __init__(self) -> None:
        self._turns_left = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @property
    def calm(self) -> bool:
        return not self._turns_left

    def stir(self) -> None:
        """Note that a branch has moved."""
        if not self._turns_left:
            asyncio.get_running_loop().call_soon(self._turn)
        self._turns_left = CALM_TURNS

    async def wait(self) -> None:
        """Return when it is this branch's turn: first come, first served."""
        self._waiting.append(turn := asyncio.Future[None]())
        self.stir()
        await turn

    def _turn(self) -> None:
        self._turns_left -= 1
        if self._turns_left:
            asyncio.get_running_loop().call_soon(self._turn)
            return
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                return self.stir()
