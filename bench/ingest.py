"""The suite on models: ClickHouse rows into Iceberg."""

import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

import clickhouse_connect

from bench.measure import verdict
from bench.run import Run
from rig import clickhouse
from rig.database import Database, approve_unmasked
from rig.usage import peak_usage

_TOTALS = "count(*), sum(id), sum(account_id), sum(amount), sum(length(path))"


def _add_events(db: Database, first: int, count: int) -> None:
    """Twenty a second, so that each batch starts with rows that tie on the cursor."""
    db.clickhouse(f"""
        INSERT INTO events
        SELECT number, toDateTime64('2026-01-01 00:00:00', 6, 'UTC') + intDiv(number + 10, 20),
               cityHash64(number) % 100000,
               concat('/v1/items/', toString(cityHash64(number, 1) % 5000)),
               cityHash64(number, 2) % 400, toDecimal64(cityHash64(number, 3) % 10000, 2) / 100
        FROM numbers({first}, {count})""")


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _load_by_python(db: Database, name: str) -> None:
    address = urlsplit(clickhouse.url())
    client = clickhouse_connect.get_client(
        host=address.hostname, port=address.port, autogenerate_session_id=False
    )
    rows = client.query_arrow(f"SELECT * FROM {db.name}.events", use_strings=True)
    db.catalog.create_table((db.name, name), rows.schema).append(rows)


def ingest(run: Run) -> None:
    """10 million ClickHouse rows into Iceberg by an append model, then further batches"""
    rows = int(10_000_000 * run.scale)
    with Database() as db:
        db.clickhouse(
            "CREATE TABLE events (id Int64, ts DateTime64(6, 'UTC'), account_id Int64, path String,"
            " duration_ms Int32, amount Decimal(12, 2)) ENGINE MergeTree ORDER BY ts"
        )
        _add_events(db, 0, rows)
        db.clickhouse("OPTIMIZE TABLE events FINAL")
        db.import_table("clickhouse", "events")
        peer = min(_seconds(partial(_load_by_python, db, f"peer{n}")) for n in range(3))
        times = []
        with peak_usage([db.pid]) as peak:
            for n in range(3):
                model = f"{db.name}.events{n}"
                db.run(
                    "SELECT weir.define_model($1, 'lake', $2, 'append', 'ts')",
                    [model, "TABLE clickhouse.events"],
                )
                load = partial(db.run, f"CALL weir.run('{model}')")
                times.append(_seconds(load))
        own = min(times)
        print(f"{rows:,} rows: Weir {own:.2f} s, clickhouse-connect and PyIceberg {peer:.2f} s")
        print(f"Target 2.00x: {peer / own:.2f}x, {verdict(peer >= 2 * own)}")
        print(f"Target under 1 GB: {peak.private_mb:.0f} MB, {verdict(peak.private_mb < 1000)}")

        snapshots = partial(db.value, f"SELECT count(*) FROM weir.snapshots('{model}')")
        idle = min(_seconds(load) for _ in range(3))
        print(f"Target under 200 ms with nothing new: {idle * 1000:.0f} ms, {verdict(idle < 0.2)}")
        run.outcome.check("snapshots after runs with nothing new", [(1,)], [(snapshots(),)])
        loaded = rows
        for batch in (rows // 1000, rows // 1000, rows // 100, rows // 10):
            _add_events(db, loaded, batch)
            loaded += batch
            print(f"{batch:,} more rows, ten of which tie: {_seconds(load) * 1000:.0f} ms")
        approve_unmasked(db, model)
        expected = db.rows(f"SELECT {_TOTALS} FROM clickhouse.events")
        run.outcome.check("totals", expected, db.rows(f"SELECT {_TOTALS} FROM {model}"))
