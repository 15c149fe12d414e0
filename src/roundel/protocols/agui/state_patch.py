"""The JSON Patch between two states, in time that is linear in their size.

A general differ searches for moved items, which is quadratic on long lists. State is mostly set and appended to.
"""

from typing import Any

from msgspec import json

_MAX_OPERATIONS = 200
Patch = list[dict[str, Any]]


def state_patch(before: Any, after: Any) -> Patch | None:
    """The operations that turn `before` into `after`, or None where a snapshot serves better."""
    patch: Patch = []
    _diff(before, after, "", patch)
    if len(patch) > _MAX_OPERATIONS or any(_needs_snapshot(operation["path"]) for operation in patch):
        return None
    return patch


def _needs_snapshot(path: str) -> bool:
    # Clients refuse to follow these keys, which would reach a JavaScript object's prototype.
    return path == "" or "/__proto__" in path or "/constructor/" in path


def _same(a: Any, b: Any) -> bool:
    """Python's equality takes True for 1, so what it accepts is confirmed as JSON."""
    return bool(a == b) and json.encode(a) == json.encode(b)


def _diff(before: Any, after: Any, path: str, patch: Patch) -> None:
    if len(patch) > _MAX_OPERATIONS or _same(before, after):
        return
    if type(before) is dict and type(after) is dict:
        patch += [{"op": "remove", "path": _child(path, key)} for key in before if key not in after]
        for key, value in after.items():
            if key not in before:
                patch.append({"op": "add", "path": _child(path, key), "value": value})
            elif not _same(before[key], value):
                _diff(before[key], value, _child(path, key), patch)
    elif type(before) is list and type(after) is list:
        _diff_lists(before, after, path, patch)
    else:
        patch.append({"op": "replace", "path": path, "value": after})


def _diff_lists(before: list[Any], after: list[Any], path: str, patch: Patch) -> None:
    shared = min(len(before), len(after))
    if _same(before[:shared], after[:shared]):
        start = shared
    else:
        start = next(index for index in range(shared) if not _same(before[index], after[index]))
    added = max(len(after) - len(before), 0)
    removed = max(len(before) - len(after), 0)
    # One stretch was inserted or removed if all that follows it is unchanged. Otherwise items changed in place.
    if not _same(before[start + removed :], after[start + added :]):
        for index in range(start, shared):
            _diff(before[index], after[index], f"{path}/{index}", patch)
        start = shared
    patch += [{"op": "add", "path": f"{path}/{i}", "value": after[i]} for i in range(start, start + added)]
    patch += [{"op": "remove", "path": f"{path}/{start}"}] * removed


def _child(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
