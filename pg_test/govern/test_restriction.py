"""What a restricted session cannot read, although its user is a superuser and an owner."""

import pytest

from governed import CANARY, add_people, classify
from rig.home import POSTGRES_MAJOR


@pytest.fixture(scope="module")
def session(module_db):
    db = module_db
    add_people(db, sources=["iceberg"])
    db.run(
        f"CREATE TABLE accounts AS SELECT 3 AS id, '{CANARY}@example.com' AS email, 7 AS user_id;"
        " CREATE TABLE parent (id int); ALTER TABLE accounts INHERIT parent;"
        " CREATE TABLE child () INHERITS (accounts); CREATE TABLE sibling () INHERITS (parent);"
        " CREATE VIEW shortcut AS TABLE accounts;"
        " CREATE MATERIALIZED VIEW copied AS TABLE shortcut;"
        " SELECT weir.govern('accounts'), weir.grant_all_rows('postgres', 'tenant')"
    )
    classify(db, "accounts", {"email": "email", "user_id": "user_id"})
    db.run("CREATE VIEW above AS TABLE accounts_governed")
    session = db.session()
    session.run("PREPARE earlier AS TABLE accounts")
    assert CANARY in session.rows("EXECUTE earlier")[0][1]
    session.run("SELECT weir.restrict_session()")
    return session


def test_a_governed_table_is_read_only_through_its_masking_view(session):
    for statement in (
        *(f"TABLE {table}" for table in ("accounts", "shortcut", "copied", "parent", "child")),
        "SELECT * FROM accounts_governed, shortcut",
        "SELECT a.email FROM accounts a JOIN iceberg.people USING (id)",
        "SELECT table_to_xml('accounts', true, true, '')",
        "UPDATE accounts SET id = 3 RETURNING email",
        "COPY accounts TO STDOUT",
        "EXECUTE earlier",
    ):
        error = session.error(statement)
        assert error.sqlstate == "42501", statement
        assert error.diag.message_hint == "Read its masking view, public.accounts_governed."
    for table in (
        "accounts_governed",
        "above",
        "above JOIN (SELECT id FROM iceberg.people) p USING (id)",
    ):
        assert session.column(f"SELECT DISTINCT email FROM {table}") == ["[redacted]"]
    assert session.value("SELECT user_id FROM above") != 7
    assert session.rows("TABLE sibling") == []


def test_keys_secrets_and_statistics_are_refused_and_audited(module_db, session):
    toast = session.value("SELECT reltoastrelid::regclass FROM pg_class WHERE relname = 'accounts'")
    for table in ("weir.hash_key", "pg_authid", "pg_shadow", "pg_user_mappings", "pg_stats", toast):
        assert "in a restricted session" in str(session.error(f"TABLE {table}")), table
    assert "postgres" in session.column("SELECT rolname FROM pg_roles")
    refused = module_db.column("SELECT relation FROM weir.audit_log WHERE event = 'refusal'")
    assert "weir.hash_key" in refused


def test_a_setting_does_not_change_what_is_refused(session):
    with session.trial({"quote_all_identifiers": "on"}):
        assert "in a restricted session" in str(session.error("TABLE weir.hash_key"))


def test_the_engines_own_inputs_are_restricted_too(module_db, session):
    module_db.run(
        "CREATE FUNCTION inlined() RETURNS SETOF accounts STABLE LANGUAGE sql AS 'TABLE accounts'"
    )
    error = session.error("SELECT a.email FROM inlined() a JOIN iceberg.people USING (id)")
    assert "in a restricted session" in str(error)


def test_the_engines_own_inputs_are_confined_too(module_db, session):
    with module_db.trial({"transaction_read_only": "on"}):
        module_db.run("SELECT weir.confine()")
        error = module_db.error("SELECT count(*) FROM iceberg.people, pg_try_advisory_xact_lock(1)")
    assert "in a confined transaction" in str(error)


def test_errors_cannot_carry_raw_values(session):
    for statement in (
        "TABLE weir.runs",
        "TABLE weir.schedule_runs",
        "UPDATE accounts SET id = NULL",
    ):
        assert "in a restricted session" in str(session.error(statement)), statement


def test_a_function_is_restricted_under_a_parallel_plan(module_db, session):
    module_db.run(
        "CREATE FUNCTION first_email() RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql"
        " AS 'BEGIN RETURN (SELECT min(email) FROM accounts); END'"
    )
    forcing = "debug_parallel_query" if POSTGRES_MAJOR > 15 else "force_parallel_mode"
    with session.trial({forcing: "on"}):
        assert "in a restricted session" in str(session.error("SELECT first_email()"))


@pytest.fixture(scope="module")
def owner(module_db, session):
    """An ordinary role that owns the governed table, and so is a raw reader."""
    role = module_db.role("owner")
    module_db.run(f"ALTER TABLE accounts OWNER TO {role}; GRANT CREATE ON SCHEMA public TO {role}")
    module_db.run("INSERT INTO accounts TABLE accounts; ANALYZE accounts")
    return role


TELLS = "LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE '%', {}; RETURN {}; END$$"
EMAIL = "(SELECT min(email) FROM public.accounts)"


@pytest.mark.parametrize("made", ["before", "during"])
@pytest.mark.parametrize(
    ("making", "using"),
    [
        *(
            (
                f"CREATE FUNCTION {name}() RETURNS int SECURITY DEFINER {TELLS.format(EMAIL, 1)}",
                f"SELECT {name}()",
            )
            for name in ("pg_temp.f", "public.f")
        ),
        (
            "CREATE TEMP TABLE k (a int PRIMARY KEY); INSERT INTO k VALUES (1);"
            " CREATE TEMP TABLE u (a int REFERENCES k ON DELETE CASCADE); INSERT INTO u VALUES (1);"
            f" CREATE FUNCTION pg_temp.f() RETURNS trigger {TELLS.format(EMAIL, 'old')};"
            " CREATE TRIGGER t BEFORE DELETE ON u FOR EACH ROW EXECUTE FUNCTION pg_temp.f()",
            "DELETE FROM k",
        ),
        (
            "CREATE TEMP TABLE k (a int); CREATE RULE r AS ON INSERT TO k DO ALSO TABLE accounts",
            "INSERT INTO k VALUES (1)",
        ),
        (
            f"CREATE FUNCTION pg_temp.f() RETURNS trigger {TELLS.format('old', 'old')};"
            " CREATE TRIGGER t BEFORE DELETE ON accounts FOR EACH ROW EXECUTE FUNCTION pg_temp.f()",
            "DELETE FROM accounts",
        ),
        (
            f"CREATE FUNCTION pg_temp.f(int, int) RETURNS bool STRICT {TELLS.format('$1', 'true')};"
            " CREATE OPERATOR pg_temp.<<< (function = pg_temp.f, leftarg = int, rightarg = int,"
            " restrict = scalarltsel)",
            "SELECT FROM accounts WHERE user_id OPERATOR(pg_temp.<<<) 1",
        ),
        (
            f"CREATE FUNCTION f(text) RETURNS int IMMUTABLE {TELLS.format('$1', 1)}",
            "CREATE INDEX ON accounts (f(email))",
        ),
        ("SELECT", "ALTER TABLE accounts ADD CHECK (email::int > 0)"),
        (
            "CREATE MATERIALIZED VIEW m AS SELECT email::int FROM accounts WITH NO DATA",
            "REFRESH MATERIALIZED VIEW m",
        ),
        (
            "CREATE TEMP TABLE k AS SELECT 1 AS a; CREATE TEMP VIEW v AS TABLE k;"
            f" CREATE POLICY p ON k USING ({EMAIL}::int > 0);"
            " ALTER TABLE k ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            "TABLE v",
        ),
    ],
    ids=lambda statement: statement[:24],
)
def test_a_raw_reader_s_own_code_is_restricted_too(module_db, owner, made, making, using):
    restrict = "SELECT weir.restrict_transaction()"
    with module_db.session(owner) as reader, reader.trial():
        steps = (making, restrict) if made == "before" else (restrict, making)
        error = reader.error("; ".join((*steps, using)))
        assert (error.sqlstate, "restricted session" in str(error)) == ("42501", True)
        assert reader.notices == []


def test_a_restricted_role_still_makes_tables_and_inserts(module_db, owner):
    with module_db.session(owner) as reader, reader.trial():
        reader.run("SELECT weir.restrict_transaction(); CREATE TABLE k (a int PRIMARY KEY)")
        assert reader.run("INSERT INTO accounts VALUES (4)").rowcount == 1


def test_a_materialised_view_that_may_hold_raw_values_is_refused(module_db, session):
    module_db.table("plain", "id int", [(1,)], sources=["iceberg"])
    for name, table in enumerate(("iceberg.plain", "iceberg.people", "above")):
        module_db.run(f"CREATE MATERIALIZED VIEW copy{name} AS TABLE {table}")
    module_db.run("CREATE VIEW over_copy AS TABLE copy1; CREATE VIEW keys AS TABLE weir.hash_key")
    assert session.rows("TABLE copy0") == [(1,)]
    for table in ("copy1", "copy2", "over_copy", "keys"):
        assert "in a restricted session" in str(session.error(f"TABLE {table}")), table
