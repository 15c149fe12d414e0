"""Reads PostgreSQL URLs, for the store and for DBOS.

Hosts hand out one URL for every driver. Its options are first put in libpq's terms, which DBOS's driver speaks, and
from there in asyncpg's, for the store. An option that protects the connection is enforced or refused, never dropped.
"""

import math
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar
from urllib.parse import parse_qsl, urlencode

from roundel.errors import UsageError

Options: TypeAlias = dict[str, str]
Number = TypeVar("Number", int, float)

_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_MODE_NAMES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
# The weakest sslmode in which each option has any effect.
_NEEDS_MODE = {"sslrootcert": "verify-ca", "sslcrl": "verify-ca", "ssl_min_protocol_version": "require"}

_STORES_OWN = ("pool_size", "timeout", "pgbouncer")
# Hints for Prisma, node-postgres and Vercel.
_FOR_OTHER_DRIVERS = ("connection_limit", "pool_timeout", "uselibpqcompat", "supa", "workaround")

_TLS_FILES = ("sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl")
_TLS_VERSIONS = ("ssl_min_protocol_version", "ssl_max_protocol_version")
_BOTH_DRIVERS_READ = frozenset(
    {"host", "port", "dbname", "user", "password", "passfile", "service", "target_session_attrs"}
    | {"options", "application_name", "client_encoding", "krbsrvname", "gsslib"}
    | {"sslmode", "sslnegotiation", *_TLS_FILES, *_TLS_VERSIONS}
)
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_STORE_APPLIES = frozenset(("connect_timeout", "fallback_application_name", "keepalives", *_TCP_OPTIONS))
# The rest of libpq's options, each with the values that ask for nothing which asyncpg lacks.
_ONLY_LIBPQ_READS: dict[str, tuple[str, ...]] = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "load_balance_hosts": ("disable",),
    "sslcertmode": ("allow",),
    "sslcompression": ("0", "1"),
    "sslsni": ("1",),
    **dict.fromkeys(("hostaddr", "replication", "require_auth", "requirepeer", "sslcrldir", "sslkeylogfile"), ()),
    **dict.fromkeys(("min_protocol_version", "max_protocol_version", "scram_client_key", "scram_server_key"), ()),
    **dict.fromkeys(("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ()),
}
_LIBPQ_READS = _BOTH_DRIVERS_READ | _STORE_APPLIES | _ONLY_LIBPQ_READS.keys()


@dataclass(frozen=True, repr=False)  # the DSN holds the password
class StoreSettings:
    """How the store connects. `tls` replaces the DSN's TLS options where asyncpg cannot read those."""

    dsn: str
    tls: ssl.SSLContext | None
    socket_options: list[tuple[int, int, int]]
    pool_size: int
    timeout: float
    connect_timeout: float
    is_behind_pooler: bool
    stands_in_for_channel_binding: bool


def store_settings(url: str) -> StoreSettings:
    """The settings in the store's URL. Raises `UsageError` for an option that the store cannot honour."""
    address, _, query = url.partition("://")[2].partition("?")
    options = _in_libpq_terms(query)

    # asyncpg has no channel binding. A checked certificate and name keep out the same attacker, a server in the middle.
    wants_binding = options.get("channel_binding", os.environ.get("PGCHANNELBINDING")) == "require"
    if wants_binding:
        options.pop("channel_binding", None)
        options.setdefault("sslrootcert", os.environ.get("PGSSLROOTCERT") or "system")
        _raise_mode(options, "verify-full", "channel_binding=require")
    for name, harmless in _ONLY_LIBPQ_READS.items():
        if name in options and options.pop(name) not in harmless:
            raise UsageError(f"The PostgreSQL store's driver cannot honour {name} as the URL gives it. Take it out.")
    if "fallback_application_name" in options:
        options.setdefault("application_name", options["fallback_application_name"])

    timeout = _positive(options, "timeout", float, 5.0)
    for_asyncpg = {name: value for name, value in options.items() if name not in (*_STORES_OWN, *_STORE_APPLIES)}
    return StoreSettings(
        dsn=f"postgresql://{address}?{urlencode(for_asyncpg)}",
        tls=_trusting_the_system(options) if options.get("sslrootcert") == "system" else None,
        socket_options=_socket_options(options),
        pool_size=_positive(options, "pool_size", int, 10),
        timeout=timeout,
        connect_timeout=_positive(options, "connect_timeout", float, timeout),
        is_behind_pooler=options.get("pgbouncer", "").lower() in ("true", "1"),
        stands_in_for_channel_binding=wants_binding,
    )


def url_for_dbos(url: str) -> str:
    """The store's own URL, or a SQLite one, as DBOS's driver takes it."""
    from sqlalchemy import make_url
    from sqlalchemy.dialects import plugins
    from sqlalchemy.exc import ArgumentError

    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):  # these may quote the password
        parsed = None
    if parsed is None or "@" in (parsed.host or ""):
        raise UsageError("Durable's URL is not valid. Check the port, and percent-encode the password.")
    if parsed.drivername == "sqlite":
        return url

    given = _in_libpq_terms(url.partition("?")[2])
    options = {name: value for name, value in given.items() if name in _LIBPQ_READS}
    for name, value in given.items():
        if name not in _LIBPQ_READS and name not in _STORES_OWN:  # a server setting, as it is to asyncpg
            setting = f"{name}={value}".replace("\\", "\\\\").replace(" ", "\\ ")
            options["options"] = f"{options.get('options', '')} -c {setting}".lstrip()
    if options.get("sslrootcert") == "system":
        # psycopg's wheel has an OpenSSL of its own, which does not know where this system keeps its certificates.
        options["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
    plugins.register("roundel_unprepared", __name__, Unprepared.__name__)
    options["plugin"] = "roundel_unprepared"
    return parsed.set(drivername="postgresql", query=options).render_as_string(hide_password=False)


class Unprepared:
    """A SQLAlchemy plugin that stops psycopg from keeping prepared statements, which a pooler would lose.

    The URL is the only setting that reaches every engine that DBOS creates.
    """

    def __init__(self, url: Any, engine_arguments: dict[str, Any]) -> None:
        engine_arguments["connect_args"] = {**engine_arguments.get("connect_args", {}), "prepare_threshold": None}

    def update_url(self, url: Any) -> Any:
        return url

    def handle_dialect_kwargs(self, dialect: Any, arguments: Any) -> None: ...
    def handle_pool_kwargs(self, pool: Any, arguments: Any) -> None: ...
    def engine_created(self, engine: Any) -> None: ...


def _in_libpq_terms(query: str) -> Options:
    options = {name: value for name, value in parse_qsl(query) if name not in _FOR_OTHER_DRIVERS}
    if "database" in options:
        options.setdefault("dbname", options.pop("database"))
    if options.pop("schema", "public") != "public":
        raise UsageError("schema in the PostgreSQL URL is an option of Prisma's. Write search_path in its place.")

    spellings = [name for name in ("sslmode", "ssl", "requiressl") if name in options]
    modes = {_mode(name, options.pop(name)) for name in spellings}
    if modes:
        options["sslmode"] = max(modes, key=_MODES.index)
    if options.get("sslrootcert") == "system":
        _raise_mode(options, "verify-full", "sslrootcert=system")  # anyone can get a certificate for some other name
    for name, mode in _NEEDS_MODE.items():
        if name in options:
            _raise_mode(options, mode, name)

    # A pooler may pass over a setting that it does not know, and the connection would then be left unprotected.
    for name in options.keys() - _LIBPQ_READS:
        if name.lower().startswith(("ssl", "tls", "channel")):
            raise UsageError(f"{name} in the PostgreSQL URL is not an option of libpq's. Use sslmode and sslrootcert.")
    return options


def _mode(name: str, value: str) -> str:
    mode = _MODE_NAMES.get(value.lower(), value.replace("_", "-"))
    if mode not in _MODES:
        raise UsageError(f"{name} for PostgreSQL must be one of {', '.join(_MODES)}.")
    return mode


def _raise_mode(options: Options, needed: str, by: str) -> None:
    """Make sslmode at least what an option needs, unless the URL itself allows for no encryption."""
    if options.get("sslmode") in _MODES[: _MODES.index("require")]:
        raise UsageError(
            f"{by} would have no effect with sslmode={options['sslmode']}. "
            f"Write sslmode={needed} in the PostgreSQL URL, or take {by} out."
        )
    mode = options.get("sslmode") or _mode("PGSSLMODE", os.environ.get("PGSSLMODE") or needed)
    options["sslmode"] = max(mode, needed, key=_MODES.index)


def _trusting_the_system(options: Options) -> ssl.SSLContext:
    """asyncpg takes "system" for a file's name, and reads no other TLS option once it is given a context."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])  # sslnegotiation=direct requires it
    try:
        if "sslcert" in options:
            context.load_cert_chain(options["sslcert"], options.get("sslkey"), options.get("sslpassword", ""))
        if "sslcrl" in options:
            context.load_verify_locations(options["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    except OSError as error:
        raise UsageError(f"The sslcert, sslkey or sslcrl in the store's URL cannot be used: {error}") from None
    context.minimum_version = _tls_version(options, "ssl_min_protocol_version", context.minimum_version)
    context.maximum_version = _tls_version(options, "ssl_max_protocol_version", context.maximum_version)
    return context


def _tls_version(options: Options, name: str, default: ssl.TLSVersion) -> ssl.TLSVersion:
    try:
        return ssl.TLSVersion[options[name].replace(".", "_")] if name in options else default
    except KeyError:
        raise UsageError(f"{name} in the store's URL must be a version such as TLSv1.3.") from None


def _socket_options(options: Options) -> list[tuple[int, int, int]]:
    """Arguments for `setsockopt`. As in libpq, zero leaves the system's default, and so does a system without one."""
    chosen = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(options.get("keepalives") != "0"))]
    for name, constant in _TCP_OPTIONS.items():
        if options.get(name, "0") != "0" and hasattr(socket, constant):
            chosen.append((socket.IPPROTO_TCP, getattr(socket, constant), _positive(options, name, int, 30)))
    return chosen


def _positive(options: Options, name: str, kind: Callable[[str], Number], default: Number) -> Number:
    try:
        value = kind(options[name]) if name in options else default
        if 0 < value < math.inf:
            return value
    except ValueError:
        pass
    raise UsageError(f"{name} in the store's URL must be a number above zero, such as {default:g}.")
