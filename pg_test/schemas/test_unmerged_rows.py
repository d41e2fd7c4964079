"""Rows that a ClickHouse engine has yet to merge never show, even through a view."""

import pytest


def merging(db, name, engine, column="Int64"):
    db.clickhouse(f"CREATE TABLE {name} (k Int32, v {column}) ENGINE {engine} ORDER BY k")
    db.clickhouse(f"SYSTEM STOP MERGES {name}")
    for rows in ("(1, 1), (2, 5)", "(1, 2)"):
        db.clickhouse(f"INSERT INTO {name} VALUES {rows}")


def expect(db, name, merged):
    db.import_table("clickhouse", name)
    db.run(f"CREATE TABLE heap.{name} (k, v) AS VALUES (1, {merged}::bigint), (2, 5)")
    for query in ("TABLE @", "SELECT count(*) FROM @", "SELECT k FROM @ WHERE v = 1"):
        db.same(query.replace("@", f"clickhouse.{name}"))


@pytest.mark.parametrize(
    ("engine", "column", "merged"),
    [
        ("SummingMergeTree", "Int64", 3),
        ("AggregatingMergeTree", "SimpleAggregateFunction(sum, Int64)", 3),
        ("ReplacingMergeTree", "Int64", 2),
    ],
)
def test_a_table_and_views_over_it(module_db, tmp_name, engine, column, merged):
    db, name = module_db, tmp_name
    merging(db, name, engine, column)
    db.clickhouse(f"CREATE VIEW {name}_v AS SELECT k, v FROM {name}")
    db.clickhouse(f"CREATE VIEW {name}_w AS SELECT k, sum(v) AS v FROM {name}_v GROUP BY k")
    for table in (name, f"{name}_v", f"{name}_w"):
        expect(db, table, merged)
    db.run(f"ALTER FOREIGN TABLE clickhouse.{name}_v OPTIONS (final 'false')")
    db.run(f"SELECT weir.approve('clickhouse.{name}_v')")
    both = f"clickhouse.{name}_v JOIN clickhouse.{name}_w USING (k)"
    assert db.value(f"SELECT count(*) FROM {both}") == 3


def test_a_user_who_may_change_no_setting_is_refused_a_view_that_needs_one(db):
    merging(db, "latest", "ReplacingMergeTree")
    db.clickhouse("CREATE VIEW careful AS SELECT l.k, l.v FROM latest AS l FINAL")
    db.clickhouse("CREATE VIEW careless AS SELECT k, v FROM latest")
    db.clickhouse("CREATE VIEW outer_view AS SELECT * FROM careless")
    db.import_table("clickhouse", "outer_view")
    db.run(
        "ALTER USER MAPPING FOR PUBLIC SERVER events"
        " OPTIONS (SET user 'reader', SET password 'reader-secret')"
    )
    expect(db, "careful", 2)
    assert "Add FINAL" in db.error("TABLE clickhouse.outer_view").diag.message_hint
