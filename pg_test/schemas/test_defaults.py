"""A column that an INSERT into a parent leaves out gets its default at the source."""

import pytest

from rig.database import approve_unmasked


@pytest.fixture
def parent(db):
    db.clickhouse(
        "CREATE TABLE part (id Int32, plan Nullable(String) DEFAULT 'free', n Nullable(Int32)"
        " DEFAULT 0) ENGINE MergeTree ORDER BY id"
    )
    db.run(f"""
        CREATE TABLE heap.t (id int, plan text DEFAULT 'free', n int DEFAULT 7);
        CREATE TABLE clickhouse.t (id int, plan text, n int DEFAULT 7) PARTITION BY RANGE (id);
        CREATE FOREIGN TABLE part (n int, plan text, id int) SERVER events
          OPTIONS (schema_name '{db.name}');
        ALTER TABLE clickhouse.t ATTACH PARTITION part FOR VALUES FROM (0) TO (100)""")
    approve_unmasked(db, "part")
    return db


@pytest.mark.parametrize("pushdown", ["on", "off"])
def test_a_column_that_is_left_out(parent, pushdown):
    db = parent
    db.run(f"SET weir.pushdown = {pushdown}")
    for schema in ("heap", "clickhouse"):
        table = f"{schema}.t"
        db.run(f"INSERT INTO {table} (id) VALUES (1), (2)")
        db.run(f"INSERT INTO {table} VALUES (3, DEFAULT, DEFAULT)")
        db.run(f"INSERT INTO {table} VALUES (4, NULL, NULL)")
        assert db.rows(f"INSERT INTO {table} (id) SELECT 5 RETURNING id, n") == [(5, 7)]
        db.run(f"CREATE VIEW {schema}.v AS TABLE {table}")
        db.run(f"ALTER VIEW {schema}.v ALTER plan SET DEFAULT 'paid'")
        db.run(f"INSERT INTO {schema}.v (id) VALUES (6)")
        with db.connection.cursor().copy(f"COPY {table} (id) FROM STDIN") as copy:
            copy.write_row((7,))
    assert len(db.same("TABLE clickhouse.t", plan="any").rows) == 7


def test_what_cannot_reach_the_default_is_refused(parent):
    for rest in ("VALUES (1, DEFAULT), (2, 'paid')", "(id) VALUES (1) RETURNING plan"):
        assert parent.error(f"INSERT INTO clickhouse.t {rest}").sqlstate == "0A000"
