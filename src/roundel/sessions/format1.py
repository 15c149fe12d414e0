"""Reads a conversation that was saved in format 1, as named records.

It writes format 2's JSON by hand, so that a later change to the types cannot change what it does.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Raw, Struct, json, structs

from roundel.sessions.entries import LARGE, decode_entries, split_blobs
from roundel.sessions.format1_runs import Json, Log, convert_runs, head_of, mark_responses
from roundel.sessions.rows import ALWAYS, Row

_CHILD_LOG = re.compile(r"(\+/.*/)log/(\d+)", re.DOTALL)
_OWN_CHILDREN = {"+/work/calls/": "#calls/", "+/work/flow/steps/": "#steps/", "+/aside/": "#aside/"}
_MODEL = re.compile(r"\+/model/(?=\+/|$)")
_IN_STEP = re.compile(r".*#steps/[^/]+/", re.DOTALL)
_IN_CODE = re.compile(r".*#calls/[^/]+/\+/[\w-]+-[0-9a-f]{24}-\d+/", re.DOTALL)
_REMOTE = r"(remote-[0-9a-f]{16})"
_RENAMED = [  # a value's old name, its new one, and how long it lasts
    (r"work/unfinished", "unfinished", "turn"),
    (r"work/flow/done/(\d+)", r"checkpoints/\1", "turn"),
    (rf"remote/{_REMOTE}", r"remote/\1", "thread"),
    (rf"work/{_REMOTE}", r"remote-questions/\1", "turn"),
    (rf"work/{_REMOTE}/task", r"remote-task/\1", "turn"),
    (rf"{_REMOTE}/state", r"remote-state/\1", "thread"),
    (rf"{_REMOTE}/origins/(.*)", r"remote-origins/\1/\2", "branch"),
]
_ABOUT_RUNS = ("a2a/tasks/", "a2a/seen/", "a2a/messages/", "openai/responses/", "openai/settings/", "openai/deleted/")


class _Entry(Struct):
    after: int
    messages: list[Raw] = []
    run: tuple[str, str, int] | None = None
    ending: Json | None = None


def rows_from_records(records: Mapping[str, bytes], updated_at: float = 0) -> list[Row]:
    """The rows of format 2 that hold what these records of format 1 did. Its runs get the time `updated_at`."""
    rows = (each for row in rows_without_blobs(records, updated_at) for each in _with_blobs(row))
    return list({(row.table, row.name): row for row in rows}.values())


def rows_without_blobs(records: Mapping[str, bytes], updated_at: float = 0) -> list[Row]:
    """Like `rows_from_records`, for a session that no store keeps."""
    return _Conversion(records).rows(updated_at)


def _with_blobs(row: Row) -> list[Row]:
    """A row, with its large attachments and results as blobs, where clients' references look for them."""
    if row.table != "messages" or not row.body or len(row.body) < LARGE:
        return [row]
    [whole], richer = decode_entries([row.body])
    entry, blobs = split_blobs(whole)
    if richer or not blobs:
        return [row]
    blob_rows = [Row("blobs", name, 0, data) for name, data in blobs.items()]
    return [structs.replace(row, body=json.encode(entry)), *blob_rows]


def is_listed(rows: Iterable[Row]) -> bool:
    """Whether a converted conversation is more than a chain of responses."""
    ways = {json.decode(row.body or b"")["via"] for row in rows if row.table == "runs"}
    return ways != {"responses"}


class _Conversion:
    def __init__(self, records: Mapping[str, bytes]) -> None:
        self._records = records
        self._log = self._read_log("")
        self._has_deleted_responses = any(name.startswith("+/openai/deleted/") for name in records)
        if self._has_deleted_responses:
            responses = {name: data for name, data in records.items() if name.startswith("+/openai/responses/")}
            mark_responses(self._log, {name.rpartition("/")[2]: json.decode(data) for name, data in responses.items()})
        self._values: dict[str, Row] = {}
        self._approvals: dict[str, Json] = {}
        self._about_runs: dict[str, Any] = {}
        self._answers: dict[str, Json] = {}
        self._pauses: dict[str, Json] = {}
        self._waited_for: set[tuple[str, str]] = set()  # a session's path, and an approval's id

    def rows(self, updated_at: float) -> list[Row]:
        # The deepest first, since an approval's owner is whoever is first seen to wait for it.
        for name in sorted(self._records, key=lambda name: -name.count("+/")):
            self._convert(name, self._records[name])
        for path, pause in self._pauses.items():
            self._convert_pause(path, pause)
        for id, answer in self._answers.items():
            if id in self._approvals and self._approvals[id]["status"] == "open":
                self._approvals[id] |= {"status": "answered", "answer": answer}
        open_ids = [id for id, each in self._approvals.items() if each["status"] == "open" and "" in each["shown_in"]]
        rows = convert_runs(self._log, self._about_runs, open_ids, updated_at)
        for number, entry in enumerate(self._log.entries):
            rows.append(Row("messages", str(number), number, json.encode(entry), entry["run"] or "", entry["after"]))
        for id, record in self._approvals.items():
            number = max(len(self._log.entries) - 1, 0) if record["status"] == "closed" else ALWAYS
            rows.append(Row("approvals", id, number, json.encode(record), record["status"]))
        return [*rows, *self._values.values()]

    def _read_log(self, old_path: str) -> Log:
        log = Log()
        while data := self._records.get(f"{old_path}log/{len(log.entries)}"):
            entry = json.decode(data, type=_Entry)
            # Format 1 always went on from the message last written.
            after = entry.after if entry.messages else len(log.ids) - 1
            run_id = entry.run[0] if entry.run else None
            log.entries.append(
                {"version": 2, "first": len(log.ids), "after": after, "messages": entry.messages, "run": run_id}
            )
            log.marks.append((entry.run, entry.ending))
            log.ids += [head_of(message).id for message in entry.messages]
        return log

    def _path(self, old: str) -> str:
        def rename_view(model: re.Match[str]) -> str:
            is_users_child = f"{old[: model.end()]}log/0" in self._records
            return model[0] if is_users_child else "#model/"

        path = _MODEL.sub(rename_view, old)
        for before, after in _OWN_CHILDREN.items():
            path = path.replace(before, after)
        return path

    def _put(self, name: str, value: Any, lasts: str) -> None:
        data = value if isinstance(value, bytes) else json.encode(value)
        # Which turn set it is not known, so every branch has it.
        self._values[name] = Row("values", name, ALWAYS, data, lasts)

    def _convert(self, name: str, data: bytes) -> None:
        lasts = "turn" if "+/work/" in name else "branch"
        child_log = _CHILD_LOG.fullmatch(name)
        if child_log and data.startswith(b'{"after":'):
            if child_log[2] == "0":
                for number, entry in enumerate(self._read_log(child_log[1]).entries):
                    self._put(f"{self._path(child_log[1])}log/{number}", entry, lasts)
        elif name.startswith("+/"):
            start = name.rfind("/+/") + 1
            path = self._path(name[:start])
            leaf = name[start + 2 :]
            if not self._convert_own(path, leaf, data, lasts):
                self._put(f"{path}+/{leaf}", data, lasts)
        elif not name.startswith("log/"):
            self._put(name, data, lasts)

    def _convert_own(self, path: str, leaf: str, data: bytes, lasts: str) -> bool:
        """Convert a value if it is one of Roundel's, which shared their names with users'."""
        for old, new, own_lasts in _RENAMED:
            match = re.fullmatch(old, leaf)
            if match:
                self._put(f"{path}#{match.expand(new)}", data, "turn" if lasts == "turn" else own_lasts)
                return True
        in_step = _IN_STEP.fullmatch(path)
        if leaf == "conversation" and b'"holder":' in data:
            self._put(f"{path}#conversation", data, "turn" if lasts == "turn" else "thread")
        elif leaf.startswith("summary/") and b'"through":' in data:
            self._put(f"{path}#{leaf}", data, lasts)
        elif leaf == "code" and b'"interpreter":' in data:
            self._put(f"{path}#code", data, "turn")
        elif leaf in ("value", "refused") and (in_step or _IN_CODE.fullmatch(path)):
            self._put(f"{path}#{leaf}", data, "turn")
        elif leaf == "id" and in_step:
            self._put(f"{path}#step-id", data, "turn")
        elif leaf == "question" and in_step:
            self._put(f"{path}#question", self._wait(path, [json.decode(data)])[0], "turn")
        elif leaf == "work/open":
            self._convert_open_calls(path, json.decode(data))
        elif leaf == "work/model-approvals":
            self._put(f"{path}#model-waits-for", self._wait(path, json.decode(data)), "turn")
        elif leaf == "work/pause":
            self._pauses[path] = json.decode(data)
        elif leaf == "work/flow-call":
            self._convert_flow_call(path, json.decode(data))
        elif leaf.startswith("resumed/") and data.startswith(b'{"since":'):
            self._convert_resumed(path, leaf.removeprefix("resumed/"), json.decode(data))
        else:
            return not path and self._convert_roots(leaf, data)
        return True

    def _convert_roots(self, leaf: str, data: bytes) -> bool:
        if leaf.startswith("approved/") and b'"reports":' in data:
            self._convert_approved(leaf.removeprefix("approved/"), json.decode(data))
        elif leaf.startswith("replaced/") and data == b"true" and self._log.entries:
            self._log.entries[-1].setdefault("heard", []).append(leaf.removeprefix("replaced/"))
        elif leaf.startswith("abandoned/") and data == b"true":
            self._put("#unstored-calls", data, "thread")
        elif leaf == "handover" and data.startswith(b'{"job":'):
            self._convert_handover(json.decode(data))
        elif leaf.startswith(_ABOUT_RUNS):
            self._about_runs[leaf] = json.decode(data)
        else:
            return leaf == "has-approved"
        return True

    def _record(self, id: str, path: str) -> Json:
        closed = {"version": 2, "approval": {"id": id}, "status": "closed", "owner": path, "shown_in": []}
        return self._approvals.setdefault(id, closed | {"asked_at": -1, "order": len(self._approvals)})

    def _wait(self, path: str, approvals: Iterable[Json]) -> list[str]:
        ids = []
        for approval in approvals:
            record = self._record(approval["id"], path)
            if record["status"] == "closed":
                record |= {"approval": approval, "status": "open", "owner": path, "asked_at": len(self._log.ids) - 1}
            if path not in record["shown_in"]:
                record["shown_in"].append(path)
            self._waited_for.add((path, approval["id"]))
            ids.append(approval["id"])
        return ids

    def _convert_open_calls(self, path: str, calls: dict[str, Json]) -> None:
        converted = {}
        for id, call in calls.items():
            keys = {"call": call["call"], "result_id": call["key"], "idempotency_key": call["key"]}
            if call["status"] == "claimed":  # its entry in the ledger becomes its approval
                converted[id] = keys | {"status": "asked", "approvals": [call["key"]]}
            else:
                approvals = self._wait(path, call.get("approvals", ()))
                converted[id] = keys | {"status": call["status"], "approvals": approvals}
        self._put(f"{path}#open-calls", converted, "turn")

    def _convert_flow_call(self, path: str, call: Json) -> None:
        answers = call.pop("answers", {})
        self._answers |= answers
        # The steps are deeper, so their approvals are known by now.
        self._wait(path, [self._approvals[id]["approval"] for id in answers if self._is_open(id)])
        call["state"] = "finished" if call.pop("finished", False) else "begun"
        self._put(f"{path}#flow-call", call, "turn")

    def _is_open(self, id: str) -> bool:
        return id in self._approvals and self._approvals[id]["status"] == "open"

    def _convert_pause(self, path: str, pause: Json) -> None:
        others = [each for each in pause["approvals"] if (path, each["id"]) not in self._waited_for]
        ids = self._wait(path, others)
        flow_call = self._values.get(f"{path}#flow-call")
        if flow_call:
            self._put(flow_call.name, json.decode(flow_call.body or b"") | {"waits_for": ids}, "turn")
        elif ids:
            self._put(f"{path}#asked", {"ids": ids}, "turn")
        if path == "":
            for order, approval in enumerate(pause["approvals"]):
                self._approvals[approval["id"]] |= {"asked_at": pause["at"], "order": order}

    def _convert_resumed(self, path: str, id: str, stretch: Json) -> None:
        record = self._record(id, path)
        record.setdefault("resumed_in", {})[path] = stretch
        if path == "":
            record["answered_in"] = self._log.run_at(stretch["since"])

    def _convert_approved(self, key: str, ran: Json) -> None:
        reports = {self._path(path): message_id for path, message_id in ran["reports"].items()}
        if self._has_deleted_responses and self._log.position(reports.get("", "")) < 0:
            return  # format 1 erased a deleted response's messages, but not this copy of its call
        call = {"type": "call", "id": key, "name": ran["tool"], "arguments": ran["arguments"]}
        record = self._record(key, "")
        record |= {"approval": {"id": key, "call": call}, "result": ran["result"], "reports": reports}
        record["asked_at"] = self._log.position(reports.get("", ""))
        record["answered_in"] = self._log.run_at(record["asked_at"])

    def _convert_handover(self, handover: Json) -> None:
        messages = [message for entry in self._log.entries for message in entry["messages"]]
        order = {name: handover[name] for name in ("resume", "background", "context", "props")}
        order["messages"] = [messages[self._log.position(id)] for id in handover["messages"]]
        order |= {"via": "ag-ui", "note": {"legacy": handover["legacy"]}}
        converted = {"job": handover["job"], "order": order, "tools": handover["tools"]}
        self._put("#handover", converted | {"attempts": handover["attempts"]}, "thread")
        self._about_runs["queued"] = handover["job"]
