"""weir.govern: the same classification on an ordinary table."""

import pytest

from governed import CANARY, CLASSES, Hash, acting, add_analyst, add_people, attempt, classify

VIEW = "heap.people_governed"


@pytest.fixture(scope="module")
def tables(module_db):
    db = module_db
    add_people(db, sources=["iceberg"])
    db.analyst, db.app, db.owner = add_analyst(db), db.role("app"), db.role("owner")
    db.run(f"ALTER TABLE heap.people OWNER TO {db.owner}; GRANT ALL ON heap.people TO {db.app}")
    db.run("CREATE INDEX ON heap.people (id)")
    db.governed = db.rows("SELECT masking_view::text, raw_readers FROM weir.govern('heap.people')")
    with db.session(db.owner) as owner:
        owner.run(f"GRANT SELECT ON {VIEW} TO PUBLIC")
    db.before_review = db.error(f"TABLE {VIEW}")
    classify(db, "heap.people", CLASSES)
    return db


@pytest.fixture
def db(tables):
    with tables.trial():
        yield tables


def as_role(db, role, query):
    with acting(db, role):
        return db.answer(query)


def test_the_view_shows_what_the_lake_shows(db):
    assert "awaiting review" in str(db.before_review)
    lake = as_role(db, db.analyst, "TABLE iceberg.people ORDER BY id")
    assert as_role(db, db.analyst, f"TABLE {VIEW} ORDER BY id").rows == lake.rows
    joined = f"SELECT count(*) FROM {VIEW} JOIN iceberg.people USING (id, user_id)"
    assert as_role(db, db.analyst, joined).rows == [("20",)]
    for role in (db.owner, db.app, "postgres"):
        assert as_role(db, role, f"TABLE {VIEW}").sqlstate == "42501"


def test_the_application_goes_on_working(db):
    assert db.governed == [(VIEW, [db.app, db.owner, "pg_read_all_data"])]
    with acting(db, db.app):
        db.run(
            "INSERT INTO heap.people (id, org) VALUES (100, 9); UPDATE heap.people SET note = ''"
        )
        assert db.value(f"SELECT count(*) FROM heap.people WHERE email ~ '{CANARY}'") == 51


def test_a_later_grantee_of_the_table_sees_only_its_rows_and_the_open_columns(db):
    db.run(f"GRANT SELECT, INSERT ON heap.people TO {db.analyst}")
    assert as_role(db, db.analyst, "SELECT DISTINCT org FROM heap.people").rows == [("1",)]
    assert as_role(db, db.analyst, "INSERT INTO heap.people (org) VALUES (2)").sqlstate == "42501"
    assert as_role(db, db.analyst, "SELECT email FROM heap.people").sqlstate == "42501"


def test_the_view_is_a_barrier_that_uses_indexes_and_takes_no_writes(db):
    assert as_role(db, db.analyst, f"SELECT count(*) FROM {VIEW} WHERE note::int >= 0").rows == [
        ("20",)
    ]
    assert as_role(db, db.analyst, f"SELECT id FROM {VIEW} WHERE user_id = 40003").rows == []
    db.run(f"SET LOCAL enable_seqscan = off; GRANT ALL ON {VIEW} TO {db.analyst}")
    assert "Index Cond: (id = 3)" in db.plan(f"SELECT * FROM {VIEW} WHERE id = 3")
    assert as_role(db, db.analyst, f"DELETE FROM {VIEW}").sqlstate == "55000"


def test_nobody_can_hash_a_chosen_value(db):
    call = "SELECT weir.masked(40003::bigint, 'heap.people', 'user_id', {})"
    for key in ("NULL", "(SELECT key FROM weir.hash_key)"):
        assert as_role(db, db.analyst, call.format(key)).sqlstate == "42501"
    own = as_role(db, db.analyst, call.format("sha384('mine')")).rows
    assert own != [(str(Hash(db).integer(40003)),)]


def test_the_view_filters_for_its_reader_whoever_owns_it(db):
    db.run("SELECT weir.classify('heap.people', 'user_id', 'secret')")
    db.run(f"ALTER VIEW {VIEW} OWNER TO {db.app}")
    answer = as_role(db, db.analyst, f"SELECT DISTINCT org, email FROM {VIEW}")
    assert answer.rows == [("1", "[redacted]")]


def test_the_view_keeps_in_step(db):
    def row():
        return as_role(db, db.analyst, f"SELECT * FROM {VIEW} WHERE id = 3")

    db.run("UPDATE weir.classification SET class = 'secret' WHERE column_name = 'note'")
    assert row().rows[0][6] == "[redacted]"
    db.run("ALTER TABLE heap.people ADD phone text DEFAULT '+1 415 555 2671'")
    db.run("SELECT weir.scan('heap.people')")
    assert len(row().columns) == 8
    db.run("SELECT weir.approve('heap.people'); ALTER TABLE heap.people RENAME phone TO mobile")
    assert (row().columns[8].name, row().rows[0][8]) == ("mobile", "[redacted]")
    db.run("SELECT weir.scan('heap.people'); SELECT weir.deny('heap.people', 'amount')")
    assert "amount" in row().message
    db.run(f"SELECT weir.create_row_policy('p', 'heap.people', '{db.analyst}', 'id % 2 = 1')")
    assert as_role(db, db.analyst, f"SELECT count(mobile) FROM {VIEW}").rows == [("10",)]
    db.run(f"SELECT weir.grant_pii('{db.analyst}', 'email', '1 hour', 'support')")
    with acting(db, db.analyst):
        db.run("SELECT weir.reveal('why')")
        assert db.value(f"SELECT email FROM {VIEW} WHERE id = 3") == f"{CANARY}3@example.com"
    assert db.rows("SELECT raw FROM weir.audit_log WHERE reason = 'why' AND event = 'read'") == [
        (["email"],)
    ]


def test_types_that_only_postgres_has(db):
    db.run(
        """CREATE DOMAIN address AS varchar(8) NOT NULL CHECK (VALUE ~ '@');
        CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE odd (a address, c char(6), ip inet, m mood, n numeric(3), j jsonb, ns int[])
          PARTITION BY LIST (m);
        CREATE TABLE odd_all PARTITION OF odd DEFAULT;
        INSERT INTO odd VALUES ('a@b.c', 'ab', '10.1.2.3', 'calm', 7, '{"k": 1, "e": "x"}', '{1}');
        UPDATE weir.classes SET mask = 'truncate' WHERE class = 'ip_address'"""
    )
    classes = {"a": "email", "c": "user_id", "ip": "ip_address", "m": "secret", "n": "user_id"}
    db.run("SELECT weir.govern('odd', 'safe')")
    classify(db, "odd", classes | {"j.e": "email", "ns": "secret"})
    hashed = Hash(db)
    assert db.answer("TABLE safe").rows == [
        (
            *("[redacted]", hashed.text("ab"), "10.1.2.0/24", None, str(hashed.integer(7))),
            *('{"e": "[redacted]", "k": 1}', None),
        )
    ]
    assert not db.value("SELECT relrowsecurity FROM pg_class WHERE oid = 'odd'::regclass")


def test_a_migration_that_drops_the_view_is_mended_by_governing_again(db):
    db.run("ALTER TABLE heap.people DROP COLUMN org CASCADE; SELECT weir.govern('heap.people')")
    assert db.column(f"SELECT email FROM {VIEW}") == ["[redacted]"] * 60


def test_own_row_security_is_refused_and_ungovern_undoes_all(db):
    own = "CREATE POLICY own ON heap.people USING (id < 3)"
    assert attempt(db, own).sqlstate == "0A000"
    db.run("SELECT weir.ungovern('heap.people')")
    assert db.rows("SELECT to_regclass($1), count(*) FROM pg_policy", [VIEW]) == [(None, 0)]
    db.run(own)
    assert attempt(db, "SELECT weir.govern('heap.people')").sqlstate == "0A000"
    db.run("DROP POLICY own ON heap.people; SELECT weir.govern('heap.people')")
    db.run("DROP TABLE heap.people CASCADE")
    assert db.column("SELECT relation::text FROM weir.tables") == ["iceberg.people"]
