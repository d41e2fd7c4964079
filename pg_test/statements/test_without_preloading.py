"""Without shared_preload_libraries, even a session's first statement is right and governed."""

import pytest

from rig import postgres
from rig.database import Database, approve_unmasked


@pytest.fixture(scope="module")
def bare():
    with (
        postgres.temporary_cluster(shared_preload_libraries="") as cluster,
        Database(cluster) as db,
    ):
        rows = [(1, "acme", "ann@example.com"), (2, "acme", None), (3, "globex", "bo@example.com")]
        db.table("t", "id int, tenant text, email text", rows)
        db.table("pending", "SELECT 1 AS id", approve=False)
        db.table("people", "id int, tenant text, email text", rows)
        yield db


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM {}.t ORDER BY id",
        "SELECT t.tenant, count(*) FROM {}.t JOIN heap.t h USING (id) GROUP BY 1 ORDER BY 1",
        "SELECT id FROM heap.t h WHERE NOT EXISTS (SELECT FROM {}.t WHERE email = h.email)",
    ],
)
def test_the_first_statement_is_right_and_the_next_one_moves(bare, source, query):
    with bare.session() as session:
        assert session.answer(query.format(source)) == bare.answer(query.format("heap"))
        assert session.plan(query.format(source)).startswith("Custom Scan (Weir)")


def test_the_first_statement_is_refused_a_pending_table(bare, source):
    with bare.session() as session:
        assert session.error(f"SELECT * FROM {source}.pending").sqlstate == "42501"


def test_the_first_statement_is_filtered_and_masked(bare, source):
    role, table = bare.role(source), f"{source}.people"
    bare.run(f"""
        GRANT SELECT ON {table} TO {role};
        SELECT weir.classify('{table}', 'tenant', 'tenant');
        SELECT weir.classify('{table}', 'email', 'email');
        SELECT weir.grant_rows('{role}', 'tenant', 'acme')""")
    with bare.session(role) as session:
        rows = session.rows(f"SELECT id, email FROM {table} ORDER BY id")
    assert [id for id, _ in rows] == [1, 2]
    assert "ann" not in (rows[0][1] or "")


def test_settings_made_before_the_library_loads_hold(bare, source):
    with bare.session() as session:
        session.run("SET weir.pushdown = off")
        for _ in range(2):
            assert session.plan(f"SELECT count(*) FROM {source}.t").startswith("Aggregate")


def test_the_first_statement_stores_no_null_for_a_default_at_the_source(bare):
    bare.clickhouse(
        "CREATE TABLE part (id Int32, plan Nullable(String) DEFAULT 'free') ENGINE Memory"
    )
    bare.run(f"""
        CREATE TABLE whole (id int, plan text) PARTITION BY RANGE (id);
        CREATE FOREIGN TABLE part PARTITION OF whole DEFAULT SERVER events
          OPTIONS (schema_name '{bare.name}')""")
    approve_unmasked(bare, "part")
    for table in ("part", "whole"):
        refused = f"INSERT INTO {table} VALUES (1, DEFAULT), (2, 'paid')"
        with bare.session() as session:
            assert session.error(refused).sqlstate == "0A000"
        with bare.session() as session:
            assert session.error(refused.replace("2", "$1"), [2]).sqlstate == "0A000"
        with bare.session() as session:
            session.run(f"PREPARE put (int) AS {refused.replace('2', '$1')}")
            assert session.error("EXECUTE put (2)").sqlstate == "0A000"
        with bare.session() as session:
            session.run(f"INSERT INTO {table} (id) VALUES (3), ($1)", [3])
        with bare.session() as session:
            session.run(f"INSERT INTO {table} VALUES (4, NULL), (4, NULL)")
    assert bare.rows("TABLE whole ORDER BY id") == [(3, "free")] * 4 + [(4, None)] * 4
