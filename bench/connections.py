"""Suites on what a connection costs: many at once, a long result, and no Weir table at all."""

import re
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

from psycopg.pq import ExecStatus

from bench import contenders, workloads
from bench.measure import Fetch, verdict
from bench.run import Run
from rig import postgres
from rig.database import servers_sql
from rig.home import RigError
from rig.session import Session
from rig.usage import peak_usage


def crowd(run: Run) -> None:
    """TPC-H scale 1, shared among 2 connections and among 32, new and then warm"""
    dataset = run.dataset(workloads.TPCH)
    queries = run.choose(dataset.workload.queries())
    with dataset.open() as session, dataset.duckdb() as reference:
        expected = dict(
            zip(queries, map(contenders.expected_answers(reference), queries.values()), strict=True)
        )
        for query in queries.values():
            session.run(query)
    names = list(queries) * 6
    rates: dict[tuple[int, str], float] = {}
    for count in (2, 32):
        with ExitStack() as stack:
            sessions = [stack.enter_context(dataset.connect()) for _ in range(count)]
            for state in ("new", "warm"):
                for session in sessions if state == "warm" else ():
                    _share([session], list(queries.values()))
                start = time.perf_counter()
                with peak_usage([session.pid for session in sessions]) as peak:
                    answers = _share(sessions, [queries[name] for name in names])
                rates[count, state] = len(names) / (time.perf_counter() - start)
                for name, fetch in zip(names, answers, strict=True):
                    run.outcome.check(f"query {name}", expected[name], fetch())
                print(
                    f"{count:2} {state} connections: {rates[count, state]:.1f} queries a second;"
                    f" at most {peak.threads} threads and {peak.private_mb:.0f} MB private"
                )
    for state in ("new", "warm"):
        ratio = rates[32, state] / rates[2, state]
        print(
            f"Target the throughput of 2 {state} connections: {ratio:.2f}x, {verdict(ratio >= 1)}"
        )


def _share(sessions: Sequence[Session], queries: Sequence[str]) -> list[Fetch]:
    idle: SimpleQueue[Session] = SimpleQueue()
    for session in sessions:
        idle.put(session)

    def ask(query: str) -> Fetch:
        session = idle.get()
        try:
            return session.run(query).fetchall
        finally:
            idle.put(session)

    with ThreadPoolExecutor(len(sessions)) as pool:
        return list(pool.map(ask, queries))


def stream(run: Run) -> None:
    """The backend's private memory while SELECT * sends TPC-H's 6 million line items"""
    dataset = run.dataset(workloads.TPCH)
    with dataset.open() as session, dataset.duckdb() as reference:
        expected = reference.sql("SELECT count(*) FROM lineitem").fetchall()
        session.run("SELECT weir.clear_cache()")
    for cache in ("empty", "full"):
        with dataset.connect() as session, peak_usage([session.pid]) as peak:
            wire, rows = session.connection.pgconn, 0
            wire.send_query(b"SELECT * FROM lineitem")
            wire.set_chunked_rows_mode(10_000)
            while result := wire.get_result():
                if result.status == ExecStatus.FATAL_ERROR:
                    raise RigError(result.get_error_message())
                rows += result.ntuples
        run.outcome.check("the number of rows", expected, [(rows,)])
        met = verdict(peak.private_mb < 300)
        print(f"Target under 300 MB, from a cache that is {cache}: {peak.private_mb:.0f} MB, {met}")


def pgbench(run: Run) -> None:
    """pgbench -S, which reads no Weir table, with and without Weir loaded"""
    rates: dict[str, list[float]] = {"weir": [], "": []}
    count = f"--transactions={int(50_000 * run.scale)}"
    with postgres.temporary_cluster() as cluster:
        cluster.run("pgbench", "--initialize")
        with Session(cluster.connect()) as session:
            session.run(servers_sql())
        for _ in range(7):
            for library, measured in rates.items():
                cluster.restart(shared_preload_libraries=library)
                report = cluster.run("pgbench", "--select-only", "--no-vacuum", count).stdout
                measured += map(float, re.findall(r"tps = ([\d.]+)", report))
    for name, measured in zip(("with", "without"), rates.values(), strict=True):
        spread = f"{min(measured):.0f} to {max(measured):.0f}"
        print(f"{name:8}{statistics.median(measured):8.0f} a second (the median of {spread})")
    ratio = statistics.median(rates["weir"]) / statistics.median(rates[""])
    print(f"Target within 2%: {ratio:.3f}x, {verdict(ratio >= 0.98)}")
