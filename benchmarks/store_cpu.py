"""The host's CPU per AG-UI run on each kind of store, against SQLite. Linux.

Rounds are interleaved, and the medians are printed. It starts its own PostgreSQL, PgBouncer and Redis on loopback.
"""

import argparse
import asyncio
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack

from common import argument_parser, shuffled
from drive import WORKLOADS, measure
from servers import Server, process_usage, start_app, start_model

from tests.support.postgres import Postgres, running_postgres
from tests.support.redis import running_redis

DATABASE_SERVER = "database server"


def start_hosts(stack: ExitStack, postgres: Postgres) -> dict[str, Server]:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    pgbouncer_url = stack.enter_context(postgres.pgbouncer(postgres.new_database(), 10))
    redis = stack.enter_context(running_redis())
    model_url = start_model(stack)
    setups = {
        "SQLite": {"STORE_URL": f"sqlite:///{folder}/threads.db"},
        "PostgreSQL": {"STORE_URL": postgres.new_database()},
        "with PgBouncer": {"STORE_URL": pgbouncer_url},
        "with Redis": {"STORE_URL": postgres.new_database(), "REDIS_URL": redis.url},
    }
    return {name: start_app(stack, "endpoints:app", env | {"MODEL_URL": model_url}) for name, env in setups.items()}


def collect(hosts: dict[str, Server], postgres: Postgres, args: argparse.Namespace) -> dict[tuple[str, str], float]:
    """CPU ms per run, by store and workload."""
    samples = defaultdict(list)
    for workload in args.workloads * (args.rounds + 1):
        for name in shuffled(hosts):
            database_cpu_before = process_usage(postgres.pid).cpu_ms
            result = asyncio.run(measure(hosts[name], "/agui", WORKLOADS[workload], seconds=5, max_runs=400))
            samples[name, workload].append(result.cpu_ms)
            if name == "PostgreSQL":
                database_cpu = process_usage(postgres.pid).cpu_ms - database_cpu_before
                samples[DATABASE_SERVER, workload].append(database_cpu / result.runs)
    return {key: statistics.median(figures[1:]) for key, figures in samples.items()}  # the first round warms up


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "paced", "tools", "history"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--most", type=float, default=2, help="exit 1 above this multiple of SQLite's cost")
    args = parser.parse_args()
    with ExitStack() as stack:
        postgres = stack.enter_context(running_postgres())
        hosts = start_hosts(stack, postgres)
        costs = collect(hosts, postgres, args)
    ratios = {(name, load): costs[name, load] / costs["SQLite", load] for name in hosts for load in args.workloads}
    print(f"{'CPU ms per run':17}", *(f"{load:>14}" for load in args.workloads))
    for name in hosts:
        print(f"{name:17}", *(f"{costs[name, load]:6.2f} ({ratios[name, load]:.2f}x)" for load in args.workloads))
    print(f"{DATABASE_SERVER:17}", *(f"{costs[DATABASE_SERVER, load]:6.2f}        " for load in args.workloads))
    if max(ratios.values()) > args.most:
        raise SystemExit(f"A store costs over {args.most:g}x")


if __name__ == "__main__":
    main()
