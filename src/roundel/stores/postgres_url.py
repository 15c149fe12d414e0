"""Reads PostgreSQL URLs, for the store and for DBOS."""

from roundel.errors import UsageError


def url_for_dbos(url: str) -> str:
    """The store's own URL must serve here too, and DBOS's driver would refuse the options that size our pool."""
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):  # these may quote the password
        parsed = None
    if parsed is None or "@" in (parsed.host or ""):
        raise UsageError("Durable's URL is not valid. Check the port, and percent-encode the password.")
    if parsed.drivername == "sqlite":
        return url
    return parsed.difference_update_query(["pool_size", "timeout"]).render_as_string(hide_password=False)
