"""A listing's place, as text that a client can hold."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, json

from roundel.errors import UsageError

Text: TypeAlias = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
Number: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]


def write_cursor(*place: object) -> str:
    return base64.urlsafe_b64encode(json.encode(place)).decode().rstrip("=")


def read_cursor(cursor: str | None, kind: Any) -> Sequence[Any]:
    """The place, as a tuple of this type. Empty for the first page."""
    if not cursor:
        return ()
    try:
        place: Sequence[Any] = json.decode(base64.urlsafe_b64decode(cursor + "=="), type=kind)
    except ValueError as error:
        raise UsageError("cursor is not one that a listing returned.") from error
    return place
