"""A source's schema changes under a foreign table, and weir.refresh follows it."""

import pyarrow as pa
import pytest
from pyiceberg.types import LongType, StringType

from rig.database import approve_unmasked


@pytest.fixture
def db(db):
    db.table("t", "id int, a int, b int, mail text", [(1, 10, 20, "x@example.com")])
    return db


def evolve(db):
    return db.catalog.load_table((db.name, "t")).update_schema()


def change(db, source, iceberg, clickhouse):
    if source == "iceberg":
        with evolve(db) as update:
            iceberg(update)
    else:
        db.clickhouse(f"ALTER TABLE t {clickhouse}")


def refresh(db, source="iceberg"):
    return db.rows(f"SELECT column_name, change FROM weir.refresh('{source}.t')")


def names(db, table):
    return [column.name for column in db.run(f"TABLE {table}").description]


def test_nothing_changes_when_nothing_changed(db, source):
    assert refresh(db, source) == []
    assert db.rows(f"TABLE {source}.t") == [(1, 10, 20, "x@example.com")]


def test_a_new_column_waits_for_approval(db, source):
    change(db, source, lambda u: u.add_column("ssn", StringType()), "ADD COLUMN ssn String")
    assert refresh(db, source) == [("ssn", "queued")]
    assert names(db, f"{source}.t") == ["id", "a", "b", "mail"]
    db.run(f"SELECT weir.approve('{source}.t')")
    assert names(db, f"{source}.t") == ["id", "a", "b", "mail", "ssn"]


def test_a_dropped_column_breaks_only_its_own_queries(db, source):
    role = db.role("reader")
    db.run(f"CREATE VIEW v AS SELECT id, a FROM {source}.t; GRANT SELECT ON {source}.t TO {role}")
    change(db, source, lambda u: u.delete_column("b"), "DROP COLUMN b")
    assert db.rows("TABLE v") == [(1, 10)]
    assert "weir.refresh" in str(db.error(f"SELECT b FROM {source}.t"))
    assert refresh(db, source) == [("b", "dropped")]
    assert db.rows("TABLE v") == [(1, 10)]
    assert db.session(role).rows(f"TABLE {source}.t") == [(1, 10, "x@example.com")]


def test_a_column_that_a_view_uses_is_kept(db):
    db.run("CREATE VIEW v AS SELECT id, b FROM iceberg.t")
    evolve(db).delete_column("b").commit()
    ((kind, detail),) = db.rows("SELECT change, detail FROM weir.refresh('iceberg.t')")
    assert kind == "kept" and "view public.v" in detail
    assert db.column("SELECT id FROM v") == [1]
    db.run("DROP VIEW v")
    assert refresh(db) == [("b", "dropped")]


def test_a_new_type_is_followed_and_reviewed(db, source):
    change(
        db, source, lambda u: u.update_column("a", LongType()), "MODIFY COLUMN a Nullable(Int64)"
    )
    assert ("a", "retyped") in refresh(db, source)
    assert db.column(f"SELECT b FROM {source}.t") == [20]
    assert db.error(f"SELECT a FROM {source}.t").sqlstate == "42501"
    db.run(f"SELECT weir.approve('{source}.t')")
    assert db.rows(f"SELECT a, pg_typeof(a)::text FROM {source}.t") == [(10, "bigint")]


def test_swapped_names_keep_their_values_and_masks(db):
    db.run("SELECT weir.classify('iceberg.t', 'a', 'national_id')")
    db.run("SELECT weir.approve('iceberg.t'); CREATE VIEW v AS SELECT a, b FROM iceberg.t")
    for old, new in [("a", "spare"), ("b", "a"), ("spare", "b")]:
        evolve(db).rename_column(old, new).commit()
    assert db.rows("SELECT a, b FROM iceberg.t") == [(None, 20)]
    assert sorted(refresh(db)) == [("a", "renamed"), ("b", "renamed")]
    assert db.rows("SELECT b, a FROM iceberg.t") == db.rows("TABLE v") == [(None, 20)]
    assert refresh(db) == []


def test_a_local_name_outlasts_a_rename(db):
    db.run("ALTER FOREIGN TABLE iceberg.t RENAME a TO mine")
    evolve(db).rename_column("a", "theirs").commit()
    assert refresh(db) == [("mine", "renamed")]
    assert db.column("SELECT mine FROM iceberg.t") == [10]


def test_a_recreated_table_is_not_opened(db):
    # The rig's catalog can lose a namespace that has no table for a moment.
    db.catalog.create_table((db.name, "other"), pa.schema([("a", pa.int32())]))
    db.catalog.purge_table((db.name, "t"))
    data = pa.table({"id": pa.array([2], pa.int32()), "a": ["CANARY"]})
    db.catalog.create_table((db.name, "t"), data.schema).append(data)
    refresh(db)
    assert db.error("SELECT id FROM iceberg.t").sqlstate == "42501"
    approve_unmasked(db, "iceberg.t")
    assert db.rows("TABLE iceberg.t") == [(2, "CANARY")]


def test_refresh_is_for_the_owner_and_stewards(db):
    owner, steward = db.role("owner"), db.role("steward", "IN ROLE weir_steward")
    db.run(f"ALTER FOREIGN TABLE iceberg.t OWNER TO {owner}; GRANT ALL ON iceberg.t TO PUBLIC")
    assert (
        db.session(db.role("plain")).error("SELECT weir.refresh('iceberg.t')").sqlstate == "42501"
    )
    for role, column in [(owner, "a"), (steward, "b")]:
        evolve(db).delete_column(column).commit()
        assert refresh(db.session(role)) == [(column, "dropped")]
    assert db.error("SELECT weir.refresh('heap.t')").sqlstate == "42809"
