"""What a steward is told, and what an owner may do, as decisions and tables change in any order."""

import pytest

from governed import classify

CREATE = (
    "CREATE FOREIGN TABLE t (id bigint, org text, email text)"
    " SERVER local_lake OPTIONS (create_if_missing 'true'); GRANT SELECT ON t TO PUBLIC"
)
LOAD = "INSERT INTO t VALUES (1, 'acme', 'ada@example.com'), (2, 'bolt', 'bo@example.com')"


@pytest.fixture
def db(db):
    db.names = {name: db.role(name) for name in ("owner", "acme", "bolt")}
    db.run(
        """GRANT CREATE ON SCHEMA public TO PUBLIC;
        GRANT USAGE ON FOREIGN SERVER local_lake TO {owner};
        SELECT weir.grant_rows('{acme}', 'tenant', 'acme'),
               weir.grant_rows('{bolt}', 'tenant', 'bolt')""".format(**db.names)
    )
    db.owner, db.acme, db.bolt = (db.session(role) for role in db.names.values())
    db.owner.run(CREATE)
    return db


def explained(db, role, column=None, table="t"):
    (line,) = db.rows(
        "SELECT access, reason FROM weir.explain_access($1::regclass, $2::regrole)"
        " WHERE column_name IS NOT DISTINCT FROM $3::text",
        [table, db.names[role], column],
    )
    return line


def test_an_owner_loads_a_table_that_a_steward_has_begun_to_classify(db):
    owner = db.names["owner"]
    db.run(f"""
        SELECT weir.classify('t', 'org', 'tenant'), weir.classify('t', 'email', 'email'),
               weir.create_row_policy('low', 't', '{owner}', 'id < 3'),
               weir.grant_rows('{owner}', 'tenant', 'acme')""")
    for outside in ("(1, 'bolt')", "(3, 'acme')"):
        assert "outside the rows" in str(db.owner.error(f"INSERT INTO t VALUES {outside}"))
    assert db.owner.run("INSERT INTO t VALUES (1, 'acme', 'ada@example.com')").rowcount == 1


@pytest.mark.parametrize(
    "decision",
    [
        "classify('t', 'org', 'tenant')",
        "create_row_policy('own', 't', '{owner}', 'org = ''acme''')",
    ],
)
def test_but_not_once_the_decision_is_on_another_column(db, decision):
    db.run(f"SELECT weir.{decision}".format(**db.names))
    db.run(
        "SELECT weir.grant_rows('{owner}', 'tenant', 'acme'), weir.unmanage('t')".format(**db.names)
    )
    db.owner.run("""
        ALTER FOREIGN TABLE t ALTER org OPTIONS (column_name 'email'),
                              ALTER email OPTIONS (column_name 'org')""")
    assert "may not bypass" in str(db.owner.error("INSERT INTO t VALUES (1, 'acme', 'bolt')"))


def test_a_column_that_is_refused_as_awaiting_review_is_in_the_queue(db):
    classify(db, "t", {})
    db.owner.run("ALTER FOREIGN TABLE t ADD phone text")
    assert "awaiting review" in str(db.acme.error("SELECT phone FROM t"))
    queue = "SELECT column_name FROM weir.review_queue"
    closed = "SELECT column_name FROM weir.policies WHERE kind = 'closed'"
    assert db.column(queue) == db.column(closed) == ["phone"]
    db.run("SELECT weir.approve('t')")
    assert db.column(queue) == db.column(closed) == []


def test_an_owner_cannot_drop_the_field_that_scopes_rows(db):
    db.owner.run(LOAD)
    classify(db, "t", {"org": "tenant"})
    error = db.owner.error("ALTER FOREIGN TABLE t DROP org")
    assert error.sqlstate == "2BP01"
    assert db.acme.column("SELECT id FROM t") == [1]
    db.run(error.diag.message_hint.partition(" with ")[2].rstrip("."))
    db.owner.run("ALTER FOREIGN TABLE t DROP org")
    assert db.acme.value("SELECT count(*) FROM t") == 2


def test_a_scope_that_the_source_lost_shows_after_a_scan(db):
    db.table("e", "id int, org text", [(1, "acme"), (2, "bolt")], sources=["clickhouse"])
    db.run("SELECT weir.classify('clickhouse.e', 'org', 'tenant')")
    db.run("GRANT SELECT ON clickhouse.e TO PUBLIC")
    db.clickhouse("ALTER TABLE e RENAME COLUMN org TO team")
    db.run("SELECT weir.refresh('clickhouse.e'); SELECT weir.approve('clickhouse.e')")
    assert "If it was renamed" in db.acme.error("SELECT id FROM clickhouse.e").diag.message_hint
    assert explained(db, "acme", table="clickhouse.e")[0] == "no rows"
    queue = "SELECT column_name FROM weir.review_queue WHERE relation = 'clickhouse.e'::regclass"
    assert db.column(queue) == ["org"]
    db.run("SELECT weir.classify('clickhouse.e', 'team', 'tenant')")
    db.run("SELECT weir.classify('clickhouse.e', 'org', 'none')")
    assert db.acme.column("SELECT id FROM clickhouse.e") == [1]
    assert db.column(queue) == []


def test_a_materialised_view_counts_as_what_it_was_filled_with(db):
    db.owner.run(LOAD)
    classify(db, "t", {"org": "tenant"})
    db.acme.run("CREATE MATERIALIZED VIEW copied AS TABLE t; GRANT SELECT ON copied TO PUBLIC")
    db.run("SELECT weir.classify('t', 'email', 'email')")
    assert db.bolt.column("SELECT email FROM copied") == ["ada@example.com"]
    assert explained(db, "bolt", "email")[0] == "raw"
    reason = explained(db, "bolt")[1]
    assert "('bolt')" in reason and "through public.copied: org IN ('acme')" in reason

    db.acme.run("REFRESH MATERIALIZED VIEW copied")
    assert explained(db, "bolt", "email")[0] == "masked"
    assert "refresh it" in db.bolt.error("TABLE copied INTERSECT TABLE copied").diag.message_hint
    db.run("SELECT weir.deny('t')")
    assert (explained(db, "bolt")[0], db.bolt.column("SELECT id FROM copied")) == ("some rows", [1])
