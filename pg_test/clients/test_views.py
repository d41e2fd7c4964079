"""The plain views of weir.create_views: the same access and plans, and never in the table's way."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from governed import acting, add_analyst, add_people, attempt
from rig.daemon import wait_until
from rig.database import approve_unmasked
from rig.home import POSTGRES_MAJOR

COLUMNS = (
    "SELECT attname, format_type(atttypid, atttypmod), col_description(attrelid, attnum)"
    " FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped"
    " ORDER BY attnum"
)


def views(db, schema="iceberg_views"):
    query = "SELECT viewname FROM pg_views WHERE schemaname = $1 ORDER BY 1"
    return db.column(query, [schema])


def assert_mirrors(db, table, view):
    assert db.rows(COLUMNS, [view]) == db.rows(COLUMNS, [table])
    assert db.rows(f"TABLE {view} ORDER BY 1") == db.rows(f"TABLE {table} ORDER BY 1") != []


@pytest.mark.parametrize(
    "query",
    [
        "SELECT status, email, sum(amount) FROM sales WHERE day > '2024-07-01' GROUP BY 1, 2",
        "SELECT count(b.id) FROM sales a LEFT JOIN sales b ON b.id = a.id + 2 WHERE a.paid",
        "SELECT id FROM sales WHERE id NOT IN (SELECT id FROM sales WHERE paid) ORDER BY 1 LIMIT 5",
        "SELECT count(*) FROM sales",
        "SELECT * FROM sales WHERE 1 <> 1 LIMIT 0",
    ],
)
def test_a_query_has_the_tables_answer_and_plan(shop, source, query):
    def outcome(schema, pushdown):
        with acting(shop, shop.analyst, f"SET LOCAL weir.pushdown = {pushdown}", schema=schema):
            return sorted(shop.rows(query), key=repr), shop.plan(query)

    for pushdown in ("off", "on"):
        rows, plan = outcome(f"{source}_views", pushdown)
        assert rows == outcome("seen", pushdown)[0]
    # Before 17, Postgres keeps the scan beneath a filter that is always false.
    if POSTGRES_MAJOR < 17 and "1 <> 1" in query:
        assert "AND false" in plan
    else:
        assert plan == outcome(source, "on")[1]


@pytest.mark.parametrize("pushdown", ["on", "off"])
@pytest.mark.parametrize(
    ("change", "query", "sqlstate"),
    [
        ("REVOKE SELECT ON {0}.sales FROM PUBLIC", "count(*)", "42501"),
        ("REVOKE USAGE ON SCHEMA {0} FROM PUBLIC", "count(*)", "42501"),
        ("SELECT weir.deny('{0}.sales')", "count(*)", "42501"),
        ("SELECT weir.deny('{0}.sales', 'status')", "min(status)", "42501"),
        ("SELECT weir.deny('{0}.sales', 'status')", "min(id)", None),
        ("SELECT weir.revoke_all_rows('{1}', 'tenant')", "count(*)", "42501"),
        ("SELECT weir.grant_all_rows('{1}', 'tenant')", "count(*)", None),
        ("SELECT weir.classify('{0}.sales', 'status', 'secret')", "min(status)", None),
        ("SELECT weir.grant_pii('{1}', 'email', NULL, 'x', automatic => true)", "min(email)", None),
    ],
)
def test_the_table_decides_who_reads_what(shop, source, pushdown, change, query, sqlstate):
    setup = (f"SET LOCAL weir.pushdown = {pushdown}", change.format(source, shop.analyst))
    with acting(shop, shop.analyst, *setup):
        direct = attempt(shop, f"SELECT {query} FROM {source}.sales")
        viewed = attempt(shop, f"SELECT {query} FROM {source}_views.sales")
    assert (viewed.sqlstate, viewed.rows) == (sqlstate, direct.rows)
    assert direct.sqlstate == sqlstate


def test_a_cached_plan_loses_the_schema_too(shop, source):
    analyst = shop.session(shop.analyst)
    analyst.run(f"PREPARE p AS SELECT count(*) FROM {source}_views.sales")
    assert analyst.value("EXECUTE p") == 10_000
    shop.run(f"REVOKE USAGE ON SCHEMA {source} FROM PUBLIC")
    try:
        assert f"permission denied for schema {source}" in str(analyst.error("EXECUTE p"))
    finally:
        shop.run(f"GRANT USAGE ON SCHEMA {source} TO PUBLIC")


def test_the_views_take_no_writes_and_stay_out_of_the_catalogue(shop):
    with acting(shop, shop.analyst, "GRANT ALL ON iceberg.sales TO PUBLIC"):
        assert attempt(shop, "DELETE FROM iceberg_views.sales").sqlstate == "42501"
        found = shop.column("SELECT name FROM weir.search('sales')")
    assert "iceberg.sales" in found
    assert "iceberg_views.sales" not in found


def test_the_views_follow_an_owners_ddl(db):
    owner = db.role("owner")
    db.run(
        f"SELECT weir.create_views('iceberg'), weir.create_views('heap', 'Odd \"name\"');"
        f" GRANT CREATE ON SCHEMA iceberg, heap, public TO {owner};"
        f" GRANT USAGE ON FOREIGN SERVER local_lake TO {owner}"
    )
    session = db.session(owner)
    session.run(
        'CREATE FOREIGN TABLE iceberg.t (id int, "a b" smallint, c text) SERVER local_lake'
        " OPTIONS (create_if_missing 'true', schema_name 'n', table_name 't')"
    )
    assert "awaiting review" in str(session.error("TABLE iceberg_views.t"))
    approve_unmasked(db, "iceberg.t")
    session.run("INSERT INTO iceberg.t VALUES (1, 2, 'x')")
    for statement in (
        "COMMENT ON COLUMN iceberg.t.c IS 'it''s'",
        "ALTER FOREIGN TABLE iceberg.t ADD COLUMN d smallint",
        'ALTER FOREIGN TABLE iceberg.t RENAME "a b" TO "%s"',
        "ALTER TABLE iceberg.t ALTER id TYPE bigint",
        'ALTER FOREIGN TABLE iceberg.t DROP "%s", ADD e date',
    ):
        session.run(statement)
        approve_unmasked(db, "iceberg.t")
        assert_mirrors(db, "iceberg.t", "iceberg_views.t")
    session.run("ALTER TABLE iceberg.t RENAME TO u; COMMENT ON FOREIGN TABLE iceberg.u IS 'Units'")
    assert db.value("SELECT obj_description('iceberg_views.u'::regclass)") == "Units"
    session.run("ALTER FOREIGN TABLE iceberg.u SET SCHEMA heap")
    assert (views(db), views(db, 'Odd "name"')) == ([], ["u"])
    session.run("ALTER FOREIGN TABLE heap.u SET SCHEMA public")
    assert views(db, 'Odd "name"') == []
    db.run("ALTER SCHEMA iceberg RENAME TO lake; ALTER SCHEMA iceberg_views RENAME TO plain")
    session.run("ALTER FOREIGN TABLE u SET SCHEMA lake")
    assert_mirrors(db, "lake.u", "plain.u")
    assert db.session(db.role("other")).error("DROP FOREIGN TABLE lake.u").sqlstate == "42501"
    assert views(db, "plain") == ["u"]
    session.run("DROP FOREIGN TABLE IF EXISTS missing, lake.u")
    assert views(db, "plain") == []


@pytest.mark.parametrize(("action", "row"), [("RENAME a TO b", (1, 2)), ("DROP a", (1,))])
def test_a_views_reader_and_its_tables_ddl_take_turns(db, action, row):
    db.table("t", "id int, a int", [(1, 2)], sources=["clickhouse"])
    db.run("SELECT weir.create_views('clickhouse')")
    owner, reader = db.session(), db.session()

    def start(threads, session, statement):
        future = threads.submit(session.run, statement)
        wait_until(lambda: db.value("SELECT pg_blocking_pids($1)", [session.pid]), "a lock")
        return future

    with ThreadPoolExecutor() as threads, db.trial():
        db.run("TABLE clickhouse.t")
        altered = start(threads, owner, f"ALTER FOREIGN TABLE clickhouse.t {action}")
        read = start(threads, reader, "TABLE clickhouse_views.t")
    altered.result()
    assert read.result().fetchall() == [row]


def test_the_views_follow_a_parents_ddl(db):
    db.table("t", "id int, a int", [(1, 2)], sources=["clickhouse"])
    db.run(
        "SELECT weir.create_views('clickhouse');"
        " CREATE TABLE parent (id int, a int) PARTITION BY LIST (id);"
        " ALTER TABLE parent ATTACH PARTITION clickhouse.t DEFAULT; ALTER TABLE parent DROP a"
    )
    assert_mirrors(db, "clickhouse.t", "clickhouse_views.t")
    db.run("DROP TABLE parent")
    assert views(db, "clickhouse_views") == []


def test_the_views_follow_the_source_unless_another_view_uses_them(db):
    def refresh():
        return {row[:2] for row in db.rows("SELECT * FROM weir.refresh('clickhouse.t')")}

    db.run("SELECT weir.create_views('clickhouse')")
    db.table("t", "id int, gone int, wider int, last int", [(1, 2, 3, 4)], sources=["clickhouse"])
    db.clickhouse("ALTER TABLE t DROP COLUMN gone, ADD COLUMN new Int32")
    db.clickhouse("ALTER TABLE t MODIFY COLUMN wider Nullable(Int64)")
    assert refresh() == {("gone", "dropped"), ("wider", "retyped"), ("new", "queued")}
    assert db.error("SELECT new FROM clickhouse_views.t").sqlstate == "42703"
    assert db.error("SELECT wider FROM clickhouse_views.t").sqlstate == "42501"
    db.run("SELECT weir.approve('clickhouse.t')")
    assert_mirrors(db, "clickhouse.t", "clickhouse_views.t")
    assert db.value("SELECT new FROM clickhouse_views.t") == 0

    db.run("CREATE VIEW mine AS SELECT last FROM clickhouse_views.t")
    db.clickhouse("ALTER TABLE t DROP COLUMN last")
    assert refresh() == {("last", "kept")}
    for statement in ("DROP FOREIGN TABLE clickhouse.t", "SELECT weir.drop_views('clickhouse')"):
        assert "mine depends" in str(db.error(statement))
    db.run("ALTER FOREIGN TABLE clickhouse.t DROP last CASCADE")
    assert_mirrors(db, "clickhouse.t", "clickhouse_views.t")


def test_a_models_columns_can_change(db):
    define = "SELECT weir.define_model('public.m', 'local_lake', $1)"
    db.run("SELECT weir.create_views('public')")
    for query in ("SELECT 1 AS a, 2 AS b", "SELECT 1::bigint AS a, 3 AS c"):
        db.run(define, [query])
        db.run("CALL weir.run('public.m')")
        db.run("SELECT weir.approve('m')")
        assert db.rows("TABLE public_views.m") == db.rows(query)
    db.run("SELECT weir.drop_model('public.m')")
    assert views(db, "public_views") == []


def test_creating_and_dropping(shop):
    steward = shop.role("steward", "IN ROLE weir_steward")
    for role in (shop.analyst, steward):
        with acting(shop, role):
            assert attempt(shop, "SELECT weir.create_views('heap')").sqlstate == "42501"
    with acting(shop, steward, f"GRANT CREATE ON DATABASE {shop.name} TO {steward}"):
        for call, sqlstate in (
            ("create_views(NULL)", "3F000"),
            ("create_views('heap', 'public')", "42P06"),
            ("create_views('heap', '')", "42602"),
            ("create_views('heap', repeat('x', 64))", "42602"),
            ("create_views('iceberg', 'second')", "42710"),
            ("create_views('iceberg')", None),
            ("drop_views('iceberg_views')", "42704"),
        ):
            assert attempt(shop, f"SELECT weir.{call}").sqlstate == sqlstate, call
        shop.run("SELECT weir.drop_views('iceberg')")
        assert shop.value("SELECT to_regnamespace('iceberg_views')") is None
        assert shop.value("SELECT weir.create_views('iceberg', 'plain')::text") == "plain"
        assert views(shop, "plain") == ["sales"]
        shop.run("RESET ROLE; DROP SCHEMA plain CASCADE")
        assert shop.column("SELECT table_schema FROM weir.view_schemas") == ["clickhouse"]


def test_a_restored_dump_has_the_views_and_goes_on_following(db):
    add_people(db, sources=["iceberg"])
    analyst = add_analyst(db)
    db.run("SELECT weir.create_views('iceberg')")
    query = "TABLE iceberg_views.people ORDER BY id"
    expected = db.session(analyst).rows(query)
    db.cluster.run("pg_dump", "-Fc", "-f", db.directory / "dump", db.name)
    db.cluster.run("pg_restore", "--clean", "--exit-on-error", "-d", db.name, db.directory / "dump")
    assert db.session(analyst).rows(query) == expected
    db.run("DROP FOREIGN TABLE iceberg.people")
    assert views(db) == []


CREATE_VIEWED = """CREATE SCHEMA b;
    CREATE FOREIGN TABLE b.t (a int) SERVER local_lake OPTIONS (create_if_missing 'true');
    SELECT weir.create_views('b')"""


def test_a_dropped_schema_takes_its_schema_of_views_along(db):
    db.run(CREATE_VIEWED)
    db.run("DROP SCHEMA b CASCADE")
    assert db.value("SELECT to_regnamespace('b_views')") is None


def test_a_change_under_a_stale_snapshot_asks_for_a_retry(db):
    db.run(CREATE_VIEWED)
    session = db.session()
    session.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.run("ALTER FOREIGN TABLE b.t RENAME TO u")
    assert session.error("ALTER FOREIGN TABLE b.u OWNER TO CURRENT_USER").sqlstate == "40001"
