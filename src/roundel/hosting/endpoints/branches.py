"""The routes that list a thread's branches and switch between them. A branch is named by the position of its end."""

from itertools import zip_longest

from starlette.responses import Response

from roundel._util import new_id
from roundel.agents.late_calls import outcomes_left_behind
from roundel.errors import RequestError
from roundel.hosting.endpoints.threads import choose_to_show, path_ids
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.agui.messages import Json
from roundel.runtime.saved import thread_not_found
from roundel.runtime.turns import change_branch
from roundel.sessions.entries import START
from roundel.sessions.history import History

_PREVIEW = 80


async def list_branches(visit: Visit) -> Response:
    """Oldest first."""
    access = await choose_to_show(visit)
    saved = await access.read(path_ids(visit)[0])
    if saved is None:
        raise thread_not_found()
    await saved.session.load()
    history = saved.session.history
    return json_response({"branches": branches_of(history), "forks": _forks(history)})


def branches_of(history: History) -> list[Json]:
    current = {START, *history.path_to(history.head)}
    return [_write_branch(history, end, current) for end in _ends(history)]


def _ends(history: History) -> list[int]:
    return sorted({*history.ends(), history.head} - {START})


def _write_branch(history: History, end: int, current: set[int]) -> Json:
    """`forksAfter` is the last message that it shares with the current branch, and `preview` what it has next."""
    own = []
    fork = end
    while fork not in current:
        own.append(history.at(fork))
        fork = history.parent(fork)
    while fork != START and history.at(fork).audience not in (None, "people"):
        fork = history.parent(fork)
    first = next(iter(history.visible(reversed(own))), None)
    return {
        "id": str(end),
        "current": end == history.head,
        "forksAfter": None if fork == START else history.at(fork).id,
        "firstMessageId": first.id if first else None,
        "preview": first.text[:_PREVIEW] if first else None,
    }


def _forks(history: History) -> list[Json]:
    """Where other branches leave the current one. Each way on from there is named by its latest branch."""
    ways_on: dict[int, list[int]] = {}
    latest_end: dict[int, int] = {}
    for position in reversed(range(history.size)):
        parent = history.parent(position)
        ways_on.setdefault(parent, []).append(position)
        end = latest_end.setdefault(position, position)
        latest_end[parent] = max(end, latest_end.get(parent, end))
    path = history.path_to(history.head)
    shown = {message.id for message in history.visible(history.branch)}
    forks: list[Json] = []
    next_shown = None
    for fork, taken in reversed(list(zip_longest([START, *path], path))):
        if taken is not None and history.at(taken).id in shown:
            next_shown = history.at(taken).id
        ways = ways_on.get(fork, [])[::-1]
        # At its head, the current branch is a way of its own: the one that stops.
        current = len(ways) if taken is None else ways.index(taken)
        ends = [latest_end[way] for way in ways if way != taken]
        ends.insert(current, history.head)
        if len(ends) > 1:
            forks.append({"messageId": next_shown, "branches": list(map(str, ends)), "current": current})
    return forks[::-1]


async def switch_branch(visit: Visit) -> Response:
    """Make a branch the current one. That takes the thread's lease, so it gets 409 during a run."""
    access = await visit.choose()
    thread_id, _ = path_ids(visit)
    async with access.open_run(thread_id, new_id()) as run:
        session = run.session
        if not session.history.next_entry:
            raise thread_not_found()
        await session.load()
        ends = {str(end): end for end in _ends(session.history)}
        end = ends.get(visit.request.path_params["roundel_branch"])
        if end is None:
            raise RequestError(404, "branch_not_found", "There is no such branch.")
        left_head = session.history.head
        await change_branch(session, end)
        session.add(outcomes_left_behind(session, left_head))
        await run.save_changes()
    return Response(status_code=204)
