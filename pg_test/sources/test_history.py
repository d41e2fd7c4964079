"""Snapshots, files and time travel."""

import pyarrow as pa
import pytest

from rig import postgres
from rig.database import Database
from rig.session import literal

TOTAL = "SELECT sum(a) FROM iceberg.t"


@pytest.fixture(scope="module")
def db(module_db):
    """A table of three snapshots, whose sums are 1, 11 and 111. The first is tagged."""
    module_db.table("t", "a bigint", [(1,)], partition_by=["a"])
    table = module_db.catalog.load_table((module_db.name, "t"))
    table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "first").commit()
    for value in (10, 100):
        table.append(pa.table({"a": [value]}))
    module_db.run("GRANT SELECT ON iceberg.t TO PUBLIC")
    return module_db


def times(db):
    return db.column("SELECT committed_at::text FROM weir.snapshots('iceberg.t')")


def test_snapshots_are_those_that_pyiceberg_sees(db):
    expected = db.catalog.load_table((db.name, "t")).snapshots()
    assert db.rows(
        "SELECT snapshot_id, parent_id, (extract(epoch FROM committed_at) * 1000)::int8, operation"
        " FROM weir.snapshots('iceberg.t')"
    ) == [(s.snapshot_id, s.parent_snapshot_id, s.timestamp_ms, "append") for s in expected]
    assert db.column("SELECT refs FROM weir.snapshots('iceberg.t')") == [["first"], [], ["main"]]


def test_files_are_those_that_pyiceberg_sees(db):
    files = [task.file for task in db.catalog.load_table((db.name, "t")).scan().plan_files()]
    assert sorted(db.rows("SELECT path, rows, bytes FROM weir.files('iceberg.t')")) == sorted(
        (file.file_path, file.record_count, file.file_size_in_bytes) for file in files
    )


def test_who_may_list_what(db):
    plain = db.session(db.role("plain"))
    assert len(times(plain)) == 3
    assert plain.error("SELECT weir.files('iceberg.t')").sqlstate == "42501"
    steward = db.role("steward", "IN ROLE weir_steward")
    assert len(db.session(steward).rows("SELECT weir.files('iceberg.t')")) == 3
    with db.trial():
        db.run(f"REVOKE ALL ON iceberg.t FROM PUBLIC; SET ROLE {plain.value('SELECT user')}")
        assert db.error("SELECT weir.snapshots('iceberg.t')").sqlstate == "42501"
    for table in ("clickhouse.t", "heap.t"):
        assert db.error("SELECT weir.snapshots($1::regclass)", [table]).sqlstate == "42809"


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_as_of_lasts_for_the_transaction(db, isolation):
    with db.session() as session:
        session.run(f"PREPARE total AS {TOTAL}")
        session.run(f"BEGIN ISOLATION LEVEL {isolation}")
        for time, total in zip(times(db), (1, 11, 111), strict=True):
            session.run(f"SET LOCAL weir.as_of = {literal(time)}")
            assert session.value("EXECUTE total") == total
        session.run(f"SET LOCAL weir.as_of = {literal(times(db)[0])}")
        assert len(session.rows("SELECT weir.files('iceberg.t')")) == 1
        session.run("COMMIT")
        assert session.value("EXECUTE total") == 111


def test_as_of_on_a_function(db):
    with db.trial():
        setting = f"SET weir.as_of = {literal(times(db)[1])}"
        db.run(f"CREATE FUNCTION earlier() RETURNS numeric {setting} RETURN ({TOTAL})")
        assert (db.value("SELECT earlier()"), db.value(TOTAL)) == (11, 111)


def test_a_lasting_as_of_is_refused(db):
    with db.session() as session:
        assert "SET LOCAL" in str(session.error("SET weir.as_of = '2020-01-01'"))
        session.run("SELECT set_config('weir.as_of', $1, false)", [times(db)[0]])
        assert "SET LOCAL" in str(session.error(TOTAL))
        session.run("RESET weir.as_of")
        assert session.value(TOTAL) == 111
    role = db.role("pinned")
    db.run(f"ALTER ROLE {role} SET weir.as_of = {literal(times(db)[0])}")
    assert "SET LOCAL" in str(db.session(role).error(TOTAL))


@pytest.mark.parametrize("time", ["last week", "1999-01-01", "-infinity"])
def test_a_time_with_no_snapshot_is_an_error(db, time):
    with db.trial({"weir.as_of": time}):
        assert db.error(TOTAL).sqlstate[:2] in ("22", "42")


def test_a_table_pinned_to_a_snapshot_or_tag(db):
    second = db.column("SELECT snapshot_id FROM weir.snapshots('iceberg.t')")[1]
    for option, total in [("ref 'first'", 1), (f"snapshot_id '{second}'", 11)]:
        with db.trial():
            db.run(f"ALTER FOREIGN TABLE iceberg.t OPTIONS ({option})")
            assert db.value(TOTAL) == total


def test_as_of_that_is_set_before_the_library_is_loaded():
    with (
        postgres.temporary_cluster(shared_preload_libraries="") as cluster,
        Database(cluster) as db,
    ):
        db.table("t", "a bigint", [(1,), (10,)], sources=["iceberg"], files=2)
        setting = f"weir.as_of = {literal(times(db)[0])}"
        local, lasting = db.session(), db.session()
        local.run(f"BEGIN; SET LOCAL {setting}")
        assert local.value(TOTAL) == 1
        local.run("COMMIT")
        assert local.value(TOTAL) == 11
        lasting.run(f"SET {setting}")
        assert "SET LOCAL" in str(lasting.error(TOTAL))
