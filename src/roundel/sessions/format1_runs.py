"""The runs of a conversation in format 1, which marked its log with them, and kept responses and tasks as values."""

from typing import Any

from msgspec import Raw, Struct, json

from roundel.sessions.rows import Row

Json = dict[str, Any]


class Head(Struct):
    """All that a conversion needs to know of a message."""

    id: str
    role: str


def head_of(message: Raw) -> Head:
    return json.decode(message, type=Head)


class Log:
    """The converted entries, the run and the ending that each was marked with, and the ids of their messages."""

    def __init__(self) -> None:
        self.entries: list[Json] = []
        self.marks: list[tuple[tuple[str, str, int] | None, Json | None]] = []
        self.ids: list[str] = []
        self._positions: dict[str, int] = {}

    def position(self, message_id: str) -> int:
        """Where a message was last written, or -1."""
        if not self._positions:
            self._positions = {id: position for position, id in enumerate(self.ids)}
        return self._positions.get(message_id, -1)

    def run_at(self, position: int) -> str | None:
        """The run that wrote this position."""
        holders = (each for each in self.entries if each["first"] <= position < each["first"] + len(each["messages"]))
        return next((entry["run"] for entry in holders), None)


def mark_responses(log: Log, responses: dict[str, Json]) -> None:
    """Give each response, by its run's id, an entry of its own again.

    To delete a response, format 1 wrote the messages of those before it anew, as one first entry with no run.
    """
    if not log.entries or log.marks[0][0] is not None:
        return
    marked = {mark[0] for mark, _ in log.marks if mark}
    ends = sorted((log.position(each.get("last", "")) + 1, id) for id, each in responses.items() if id not in marked)
    whole = log.entries[0]
    parts = Log()
    start = 0
    for end, id in ends:
        messages = whole["messages"][start:end]
        questions = [place for place, each in enumerate(messages, 1) if head_of(each).role == "user"]
        parts.entries.append(whole | {"first": start, "after": start - 1, "messages": messages, "run": id})
        parts.marks.append(((id, id, max(questions, default=0)), _ending_of(responses[id]["response"])))
        start = end
    if start < len(whole["messages"]):
        parts.entries.append(whole | {"first": start, "after": start - 1, "messages": whole["messages"][start:]})
        parts.marks.append((None, None))
    log.entries[:1] = parts.entries
    log.marks[:1] = parts.marks


def _ending_of(response: Json) -> Json:
    if response["status"] in ("completed", "incomplete"):
        return {"status": "finished"}
    if response["status"] == "cancelled":
        return {"status": "cancelled"}
    return {"status": "failed", **(response["error"] or {})}


def convert_runs(log: Log, values: Json, open_ids: list[str], updated_at: float) -> list[Row]:
    """The rows of the runs. `values` are the endpoints' own, and `open_ids` the approvals that the thread waits for."""
    runs = _marked_runs(log, updated_at)
    if runs:
        last_id = log.entries[-1]["run"] or next(reversed(runs))
        ending = runs[last_id]["ending"]
        if ending:
            ending["approvals"] = open_ids if ending["status"] == "finished" else []
    for name, value in values.items():
        family, _, id = name.rpartition("/")
        if family == "openai/responses" and id in runs:
            _convert_response(runs[id], value, values[f"openai/settings/{value['settings']}"], log)
        elif family == "openai/deleted" and id in runs:
            runs[id]["via"] = "responses"
        elif family == "a2a/tasks":
            _convert_task(runs, id, value, values, len(log.entries))
        elif name == "queued" and value["run_id"] in runs:
            runs[value["run_id"]] |= {"is_queued": True, "token": value["token"], "ending": None}
    if any(run["via"] == "responses" for run in runs.values()):
        writers = {entry["run"] for entry in log.entries if entry["messages"]}
        # Deleting a response took the lease as a run of its own.
        runs = {id: run for id, run in runs.items() if id in writers or run["via"] != "ag-ui"}
    return [Row("runs", id, run["first_entry"], json.encode(run), _status(run)) for id, run in runs.items()]


def _marked_runs(log: Log, updated_at: float) -> dict[str, Json]:
    runs: dict[str, Json] = {}
    for number, (entry, (mark, ending)) in enumerate(zip(log.entries, log.marks, strict=True)):
        if mark is None:
            continue
        id, token, inputs = mark
        first = {"version": 2, "id": id, "first_entry": number, "started_at": updated_at, "via": "ag-ui"}
        run = runs.setdefault(id, first | {"output_from": entry["first"] + inputs})
        head = entry["first"] + len(entry["messages"]) - 1
        run |= {
            "token": token,
            "ending": ending,
            "head": head,
            "last_entry": number,
            "ended_at": updated_at if ending else None,
        }
    return runs


def _convert_response(run: Json, record: Json, settings: Json, log: Log) -> None:
    has_ended = record.get("last") is not None
    note = {"response": settings | record["response"], "streamed": record["streamed"], "resume": record.get("resume")}
    run |= {"via": "responses", "note": note | {"is_final": has_ended}}
    if has_ended:
        run["head"] = log.position(record["last"])
        run["ending"] = run["ending"] or {"status": "failed"}
        run["ending"] |= {"pending": record.get("pending", []), "approvals": record.get("approvals", [])}


def _convert_task(runs: dict[str, Json], name: str, task: Json, values: Json, entry_count: int) -> None:
    own = [runs[id] for id in task["runs"] if id in runs]
    for run in own:
        seen = values[f"a2a/seen/{run['id']}"]
        message = values[f"a2a/messages/{run['id']}"]
        run |= {"via": "a2a", "note": seen | {"message": message}}
    if not own:
        return
    last = own[-1]
    updated = task.get("updated", 0)
    last["note"]["notices"] = task.get("notices", [])
    last |= {"started_at": updated, "ended_at": updated if last["ending"] else None}
    if last["ending"]:
        last["ending"]["approvals"] = task.get("asked", [])
    if task.get("canceled"):
        id = f"a2a-cancel-{name}"
        cancellation = {"id": id, "first_entry": entry_count - 1, "output_from": None, "note": {"task": name}}
        runs[id] = last | cancellation | {"ending": {"status": "cancelled"}}


def _status(run: Json) -> str:
    if run["ending"]:
        status: str = run["ending"]["status"]
        return status
    return "queued" if run.get("is_queued") else "running"
