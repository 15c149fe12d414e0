"""A thread's rows as a plain dict, for tests that care only that bytes are kept."""

from roundel.sessions.rows import ALWAYS
from roundel.stores import Changes, Row


def values(bodies, **fields):
    return Changes([Row("values", name, ALWAYS, body, "thread") for name, body in bodies.items()], **fields)


def bodies(stored):
    return {row.name: row.body for row in stored.rows}
