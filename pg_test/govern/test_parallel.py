"""A parallel worker lacks the transaction's state, so it reads nothing that Weir governs."""

import pytest

from governed import CANARY, CLASSES, acting, add_analyst, add_people, attempt, classify
from rig.home import POSTGRES_MAJOR

FORCING = "debug_parallel_query" if POSTGRES_MAJOR > 15 else "force_parallel_mode"


@pytest.fixture(scope="module")
def db(module_db):
    db = module_db
    add_people(db)
    db.analyst = add_analyst(db)
    db.run("SELECT weir.govern('heap.people'); GRANT SELECT ON heap.people_governed TO PUBLIC")
    classify(db, "heap.people", CLASSES)
    db.run(f"SELECT weir.grant_pii('{db.analyst}', 'email', '1 hour', 'why')")
    return db


@pytest.mark.parametrize("pushdown", ["on", "off"])
@pytest.mark.parametrize("table", ["iceberg.people", "clickhouse.people", "heap.people_governed"])
def test_a_function_marked_safe_is_refused_in_a_worker_and_right_in_the_leader(db, table, pushdown):
    function = (
        "CREATE FUNCTION first_email() RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql"
        f" AS 'BEGIN RETURN (SELECT min(email) FROM {table}); END';"
        f" ALTER FUNCTION first_email OWNER TO {db.analyst}"
    )
    settings = f"SET LOCAL {FORCING} = on; SET LOCAL weir.pushdown = {pushdown}"
    with acting(db, db.analyst, function, settings):
        db.run("SELECT weir.reveal('why')")
        refused = attempt(db, "SELECT first_email()")
        assert (refused.sqlstate, "PARALLEL RESTRICTED" in refused.message) == ("0A000", True)
        assert CANARY in db.value(f"SELECT min(email) FROM {table}")
        db.run("ALTER FUNCTION first_email PARALLEL RESTRICTED")
        assert CANARY in db.value("SELECT first_email()")
