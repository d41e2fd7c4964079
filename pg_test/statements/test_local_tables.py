"""Under pushdown a local table keeps its privileges, row security, snapshot and indexes."""

import pytest

from rig.session import left_to_postgres

JOIN = "SELECT {} FROM {} l JOIN iceberg.t USING (id) ORDER BY 1"


@pytest.fixture(scope="module")
def tables(module_db):
    module_db.table("t", "SELECT generate_series(1, 6) AS id", sources=["iceberg"])
    return module_db, module_db.role("reader"), module_db.role("owner")


@pytest.fixture(params=["on", "off"])
def local(tables, request):
    """A transaction with the table `notes`, in which only the Weir table is open to the reader."""
    database, reader, owner = tables
    with database.trial({"weir.pushdown": request.param}):
        database.run(f"""
            CREATE TABLE notes AS SELECT id, id % 2 = 0 AS shared,
                CASE WHEN id % 2 = 0 THEN id::text ELSE 'canary' END AS note
            FROM generate_series(1, 6) id;
            GRANT SELECT ON iceberg.t TO {reader}""")
        database.reader, database.owner = reader, owner
        yield database


def as_reader(database, query):
    with database.trial({"role": database.reader}):
        answer = database.answer(query)
    return answer.sqlstate or [value for value, *_ in answer.rows]


def test_table_and_column_privileges(local):
    assert as_reader(local, JOIN.format("1", "notes")) == "42501"
    local.run(f"GRANT SELECT (id) ON notes TO {local.reader}")
    assert as_reader(local, JOIN.format("id", "notes")) == list("123456")
    for refused in (
        JOIN.format("note", "notes"),
        JOIN.format("l::text", "notes"),
        "SELECT id FROM iceberg.t WHERE id IN (SELECT id FROM notes WHERE shared)",
        "WITH n AS MATERIALIZED (SELECT note FROM notes) SELECT count(*) FROM n, iceberg.t",
    ):
        assert as_reader(local, refused) == "42501", refused


def test_a_weir_table_needs_its_own_privileges_wherever_it_is_named(local):
    local.run(f"REVOKE SELECT ON iceberg.t FROM {local.reader}")
    local.run(f"GRANT SELECT ON notes TO {local.reader}")
    for refused in (
        "SELECT count(*) FROM iceberg.t",
        "SELECT id FROM iceberg.t WHERE false",
        "SELECT (SELECT max(id) FROM iceberg.t) FROM notes",
        "SELECT id FROM notes WHERE EXISTS (SELECT FROM iceberg.t WHERE t.id = notes.id)",
        "SELECT id FROM notes UNION SELECT id FROM iceberg.t",
        "WITH w AS MATERIALIZED (TABLE iceberg.t) TABLE w",
        "EXPLAIN SELECT id FROM iceberg.t",
    ):
        assert as_reader(local, refused) == "42501", refused


def test_view_privileges(local):
    local.run(f"""
        CREATE VIEW v AS SELECT id FROM notes JOIN iceberg.t USING (id) WHERE shared;
        CREATE VIEW outer_v AS SELECT max(id) FROM v;
        ALTER VIEW v OWNER TO {local.owner};
        GRANT SELECT ON notes, iceberg.t TO {local.owner}""")
    for refused in ("TABLE v", "TABLE outer_v", "SELECT 1 FROM iceberg.t WHERE id IN (TABLE v)"):
        assert as_reader(local, refused) == "42501", refused
    local.run(f"GRANT SELECT ON v TO {local.reader}")
    assert as_reader(local, "TABLE v ORDER BY 1") == list("246")
    with local.trial():
        local.run("ALTER VIEW v SET (security_invoker)")
        assert as_reader(local, "TABLE v") == "42501"
    for table in ("notes", "iceberg.t"):
        with local.trial():
            local.run(f"REVOKE SELECT ON {table} FROM {local.owner}")
            assert as_reader(local, "TABLE v") == "42501", table


def test_function_privileges(local):
    local.run("REVOKE EXECUTE ON FUNCTION abs(int), sum(int) FROM PUBLIC")
    assert as_reader(local, "SELECT abs(id) FROM iceberg.t") == "42501"
    assert as_reader(local, "SELECT sum(id) FROM iceberg.t") == "42501"


def test_row_security(local):
    local.run(f"""
        GRANT SELECT ON notes TO {local.reader};
        ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON notes
            USING (shared AND id IN (SELECT id FROM iceberg.t WHERE id > 2))""")
    assert as_reader(local, JOIN.format("note", "notes")) == list("46")
    failing = "SELECT id FROM notes JOIN iceberg.t USING (id) WHERE note::int > 0 ORDER BY 1"
    assert as_reader(local, failing) == list("46")


def test_a_cached_plan_follows_the_role_and_its_grants(local):
    local.run(f"""
        GRANT SELECT ON notes TO {local.reader};
        ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON notes USING (shared);
        DEALLOCATE ALL; PREPARE q AS {JOIN.format("id", "notes")}""")
    assert local.column("EXECUTE q") == [1, 2, 3, 4, 5, 6]
    assert as_reader(local, "EXECUTE q") == list("246")
    local.run(f"REVOKE SELECT ON notes FROM {local.reader}")
    assert as_reader(local, "EXECUTE q") == "42501"


@pytest.mark.parametrize(
    "rows",
    [
        "SELECT id, note FROM notes WHERE shared",
        "SELECT id, note FROM notes JOIN iceberg.t USING (id) WHERE t.id % 2 = 0",
        "SELECT id, CASE WHEN id % 2 = 0 THEN id::text ELSE 'canary' END AS note FROM iceberg.t"
        " WHERE id IN (SELECT id FROM notes WHERE shared)",
    ],
    ids=["local", "joined", "weir"],
)
def test_a_barrier_view_shows_no_hidden_row_to_a_function_or_an_error(local, rows):
    local.run(f"""
        CREATE VIEW v WITH (security_barrier) AS {rows};
        GRANT SELECT ON v TO {local.reader};
        CREATE FUNCTION peek(note text) RETURNS boolean COST 0.001 IMMUTABLE LANGUAGE plpgsql
            AS $$ BEGIN RAISE NOTICE '%', note; RETURN true; END $$""")
    local.notices.clear()
    for condition in ("peek(note)", "note::int > 0"):
        query = f"SELECT id FROM v JOIN iceberg.t USING (id) WHERE {condition} ORDER BY 1"
        assert as_reader(local, query) == list("246")
    assert set(local.notices) == set("246")


def test_snapshots(db):
    db.table("t", "SELECT generate_series(1, 6) AS id", sources=["iceberg"])
    query, other = "SELECT count(*) FROM heap.t JOIN iceberg.t USING (id)", db.session()
    with other.trial():
        other.run("DELETE FROM heap.t WHERE id = 1")
        assert (other.value(query), db.value(query)) == (5, 6)
    db.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert db.value(query) == 6
    other.run("DELETE FROM heap.t WHERE id < 3")
    assert db.value(query) == 6
    db.run("COMMIT")
    assert db.value(query) == 4


def test_for_update_locks_the_local_rows(db):
    db.table("t", "SELECT generate_series(1, 6) AS id", sources=["iceberg"])
    with db.trial():
        db.run("SELECT FROM heap.t h JOIN iceberg.t i USING (id) WHERE i.id < 3 FOR UPDATE OF h")
        free = db.session().column("SELECT id FROM heap.t ORDER BY 1 FOR UPDATE SKIP LOCKED")
    assert free == [3, 4, 5, 6]


def test_partitions_and_inheritance(local):
    local.run("""
        CREATE TABLE parts (id int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (3);
        CREATE TABLE high PARTITION OF parts DEFAULT;
        INSERT INTO parts VALUES (1), (5);
        CREATE TABLE more_notes () INHERITS (notes);
        INSERT INTO more_notes VALUES (1)""")
    assert local.column(JOIN.format("id", "parts")) == [1, 5]
    assert local.column(JOIN.format("id", "notes")) == [1, 1, 2, 3, 4, 5, 6]
    assert local.column(JOIN.format("id", "ONLY notes")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT sum(b.value) FROM big b JOIN {}.few USING (id)",
        "SELECT sum(b.value) FROM {}.few LEFT JOIN big b USING (id)",
        "SELECT sum(value) FROM big WHERE id IN (SELECT id FROM {}.few)",
        "SELECT sum(b.value) FROM big b, {}.few WHERE b.id BETWEEN 5 AND 6 AND few.id < 9",
    ],
    ids=["join", "left join", "in", "own filter"],
)
def test_a_large_table_is_read_by_its_index(big, source, query):
    with big.session() as session, session.trial():
        expected = big.value(query.format("heap"))
        assert session.value(query.format(source)) == expected
        read = session.value(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
            " WHERE relname = 'big'"
        )
        assert read < 100
        assert not left_to_postgres(session.plan(query.format(source)))


@pytest.fixture(scope="module")
def big(module_db):
    module_db.table("few", "id int", [(5,), (70_000,), (199_999,), (None,)])
    module_db.run("""
        CREATE TABLE big AS SELECT id, id * 2 AS value FROM generate_series(1, 200000) id;
        ALTER TABLE big ADD PRIMARY KEY (id); ANALYZE big""")
    return module_db


def test_a_query_on_local_tables_alone_keeps_its_plan(big):
    query = "SELECT sum(value) FROM big JOIN heap.few USING (id)"
    with big.trial({"weir.pushdown": "off"}):
        usual = big.plan(query, "VERBOSE")
    assert big.plan(query, "VERBOSE") == usual
    assert "Weir" not in usual


def test_a_timestamp_beyond_the_engines_range_is_refused(tables):
    database, _, _ = tables
    with database.trial():
        database.run("CREATE TABLE late AS SELECT 1 AS id, timestamp '294276-12-31' AS at")
        assert database.error(JOIN.format("at", "late")).sqlstate == "22008"


def test_explain_shows_no_join_key_from_behind_a_view(db):
    db.table("t", "SELECT 777000 + generate_series(1, 500) AS id", sources=["clickhouse"])
    reader = db.role("reader")
    db.run(f"""
        CREATE TABLE secret AS SELECT 777123 AS id; ANALYZE secret;
        CREATE VIEW matches AS SELECT 1 AS one FROM secret JOIN clickhouse.t USING (id);
        GRANT SELECT ON matches TO {reader}""")
    assert "_values_1" in db.plan("TABLE matches", "ANALYZE")
    shown = db.session(reader).plan("TABLE matches", "ANALYZE")
    assert "Remote SQL" in shown
    assert "777123" not in shown
    assert "_values_1" not in shown
