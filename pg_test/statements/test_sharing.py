"""Sessions share one budget of memory."""

from rig.daemon import wait_until
from rig.usage import peak_usage, usage_of

HELD = "SELECT memory_bytes FROM weir.stats"
GROUPS = "SELECT a.id * 1000 + b.id, count(*) FROM iceberg.t a, iceberg.t b GROUP BY 1"
# Its second input is held whole, since there is no key to split it by.
UNSPILLABLE = """
WITH pairs AS (SELECT a.id * 2000 + b.id AS n FROM iceberg.t a, iceberg.t b)
SELECT (SELECT count(*) FROM (SELECT array_agg(n) AS list FROM pairs) l WHERE list IS NOT NULL)"""


def test_a_query_spills_to_leave_room_for_others_and_gives_its_memory_back(db):
    db.table("t", "SELECT generate_series(1, 2000)::bigint AS id", sources=["iceberg"])
    total = f"SELECT count(*), sum(count) FROM ({GROUPS}) g"
    expected = db.rows(total.replace("iceberg", "heap"))
    db.run("SET weir.total_memory_limit = '200MB'")
    db.rows(UNSPILLABLE)
    with db.session() as holder:
        holder.run("BEGIN")
        holder.run(f"DECLARE c CURSOR FOR {GROUPS.replace('1000', '2000')} ORDER BY 1")
        holder.run("FETCH c")
        held = db.value(HELD)
        assert held > 40 << 20
        db.run(f"SET weir.total_memory_limit = '{held // 1024 + 20_000}kB'")
        assert db.rows(total) == expected
        assert db.answer(UNSPILLABLE).sqlstate == "53200"
        db.run("SELECT pg_terminate_backend($1)", [holder.pid])
        wait_until(lambda: db.value(HELD) == 0, "the memory to be given back")
    db.rows(UNSPILLABLE)


def test_an_idle_session_keeps_only_so_much_freed_memory(db):
    db.table("t", "SELECT generate_series(1, 3500)::bigint AS id", sources=["iceberg"])
    with peak_usage([db.pid]) as peak:
        db.rows(f"SELECT max(count) FROM ({GROUPS.replace('1000', '1000003')}) g")
    assert peak.private_mb > 300
    wait_until(lambda: usage_of([db.pid]).private_mb < 270, "the memory to go")
