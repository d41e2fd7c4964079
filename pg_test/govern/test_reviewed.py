"""What the agent's transactions read, and how a restricted one learns that rows were filtered."""

import pytest

from governed import CANARY, CLASSES, acting, add_analyst, add_people, attempt, classify

VIEW = "heap.people_governed"


@pytest.fixture(scope="module")
def db(module_db):
    db = module_db
    add_people(db, sources=["iceberg"])
    db.table("plain", "id int", [(1,)], sources=["iceberg"])
    db.analyst = add_analyst(db)
    db.run("SELECT weir.govern('heap.people')")
    classify(db, "heap.people", CLASSES)
    db.run(f"""
        CREATE TABLE leads AS SELECT 3 AS id, '{CANARY}' AS email FROM generate_series(1, 9);
        ANALYZE leads; CREATE VIEW lead_view AS TABLE leads;
        CREATE MATERIALIZED VIEW plain_copy AS TABLE iceberg.plain;
        CREATE VIEW over_copy AS TABLE plain_copy;
        CREATE FUNCTION inlined() RETURNS SETOF leads STABLE LANGUAGE sql AS 'TABLE leads';
        CREATE FUNCTION lent() RETURNS text STABLE SECURITY DEFINER LANGUAGE sql
          AS 'SELECT min(email) FROM leads';
        CREATE FUNCTION from_file() RETURNS text STABLE SECURITY DEFINER LANGUAGE sql
          AS $$SELECT pg_read_file('PG_VERSION')$$;
        CREATE TABLE mixed (id int) PARTITION BY LIST (id);
        CREATE TABLE local_part PARTITION OF mixed DEFAULT;
        CREATE TABLE remote_only (id int) PARTITION BY LIST (id);
        ALTER TABLE remote_only ATTACH PARTITION iceberg.plain FOR VALUES IN (1);
        CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE filed (line text) SERVER files OPTIONS (filename 'PG_VERSION');
        CREATE MATERIALIZED VIEW filed_copy AS TABLE filed;
        CREATE VIEW lake_view AS TABLE iceberg.people; CREATE VIEW above AS TABLE {VIEW};
        GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC;
        GRANT SELECT ON {VIEW}, iceberg.plain TO PUBLIC""")
    return db


AGENT = "SET TRANSACTION READ ONLY; SELECT weir.restrict_to_reviewed(), weir.confine()"


@pytest.mark.parametrize("pushdown", ["on", "off"])
def test_only_reviewed_data_is_read(db, pushdown):
    with acting(db, db.analyst, f"SET LOCAL weir.pushdown = {pushdown}"):
        db.run(AGENT)
        for source in (
            *("leads", "lead_view", "plain_copy", "over_copy"),
            *("inlined()", "lent()", "from_file()"),
            *("mixed", "local_part", "filed", "filed_copy", "pg_stats"),
            "table_to_xml('leads', true, true, '')",
            "lead_view JOIN iceberg.people USING (id)",
            "iceberg.people WHERE id IN (SELECT id FROM leads)",
            "iceberg.people p, LATERAL (SELECT lent() WHERE p.id > 0) l",
        ):
            assert attempt(db, f"SELECT * FROM {source}").sqlstate == "42501", source
        for source in ("iceberg.people", "lake_view", VIEW, "above JOIN lake_view USING (id)"):
            assert db.value(f"SELECT count(*) FROM {source}") == 20, source
        assert db.rows("TABLE remote_only") == [(1,)]
        assert db.value("SELECT count(*) FROM information_schema.columns") > 0
        assert db.value("SELECT weir.entry('lead_view') ->> 'access'") == "refused"
        assert "weir.govern('public.leads')" in attempt(db, "TABLE leads").message
    with acting(db, db.analyst):
        db.run("SELECT weir.restrict_transaction()")
        assert db.value("SELECT lent()") == CANARY


@pytest.mark.parametrize("table", ["iceberg.people", "heap.people"])
@pytest.mark.parametrize(
    "body",
    [
        "RETURN ARRAY(SELECT id FROM leads)",
        "SECURITY DEFINER SET search_path = '' AS 'SELECT ARRAY(SELECT id FROM public.leads)'",
    ],
)
def test_a_row_policy_may_still_consult_an_unreviewed_table(db, table, body):
    setup = (
        f"CREATE FUNCTION mine() RETURNS int[] STABLE LANGUAGE sql {body}",
        f"SELECT weir.create_row_policy('p', '{table}', '{db.analyst}', 'id = ANY (mine())')",
    )
    with acting(db, db.analyst, *setup):
        db.run(AGENT)
        assert db.column(f"SELECT id FROM {table.replace('heap.people', VIEW)}") == [3]
        assert attempt(db, "SELECT lent()").sqlstate == "42501"


@pytest.mark.parametrize("pushdown", ["on", "off"])
def test_a_restricted_transaction_lists_the_tables_that_hid_rows(db, pushdown):
    def filtered(query, *setup):
        with acting(db, db.analyst, f"SET LOCAL weir.pushdown = {pushdown}", *setup):
            db.run(f"SELECT weir.restrict_transaction(); {query}")
            return db.value("SELECT weir.filtered_tables()")

    both = "SELECT count(*) FROM lake_view, above, iceberg.plain"
    assert filtered(both) == ["heap.people", "iceberg.people"]
    all_rows = f"SELECT weir.grant_all_rows('{db.analyst}', 'tenant')"
    assert filtered(both, all_rows) == []
    for table in ("heap.people", "iceberg.people"):
        policy = f"SELECT weir.create_row_policy('p', '{table}', '{db.analyst}', $1)"
        assert filtered(both, all_rows, policy.replace("$1", "'true'")) == []
        assert filtered(both, all_rows, policy.replace("$1", "'id < 9'")) == [table]
    own = "ALTER TABLE leads ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON leads USING (id < 3)"
    assert filtered("TABLE leads") == filtered("TABLE lead_view", own) == []
    assert filtered("TABLE leads", own) == ["public.leads"]
