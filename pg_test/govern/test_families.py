"""Parents and partitions, of heap and lake, as ordinary roles use them."""

import pytest

from governed import classify

COLUMNS = "id bigint, org text, customer_id bigint, email text"
CLASSES = {"org": "tenant", "customer_id": "user_id", "email": "email"}
LAKE = "SERVER local_lake OPTIONS (create_if_missing 'true')"


def rows(first):
    """Twenty rows, of ten customers and two tenants."""
    return (
        "SELECT i, (ARRAY['acme', 'bolt'])[i % 2 + 1], i % 10, 'p' || i || '@example.com'"
        f" FROM generate_series({first}, {first} + 19) i"
    )


@pytest.fixture
def db(db):
    """`parent` has the heap partition `hot`. `cold` is approved, and not attached yet."""
    db.owner_name, db.acme_name = db.role("owner"), db.role("acme")
    db.run(f"""
        GRANT CREATE ON SCHEMA public TO {db.owner_name};
        GRANT USAGE ON FOREIGN SERVER local_lake TO {db.owner_name};
        SELECT weir.grant_rows('{db.acme_name}', 'tenant', 'acme')""")
    db.owner, db.acme = db.session(db.owner_name), db.session(db.acme_name)
    db.owner.run(f"""
        CREATE TABLE parent ({COLUMNS}) PARTITION BY RANGE (id);
        CREATE TABLE hot PARTITION OF parent FOR VALUES FROM (100) TO (200);
        CREATE FOREIGN TABLE cold ({COLUMNS}) {LAKE};
        INSERT INTO hot {rows(100)}; INSERT INTO cold {rows(0)}""")
    classify(db, "cold", CLASSES)
    return db


def attach(db):
    db.owner.run("ALTER TABLE parent ATTACH PARTITION cold FOR VALUES FROM (0) TO (100)")


def govern(db, table="parent", classes=CLASSES):
    db.run(f"SELECT weir.govern('{table}'); GRANT SELECT ON {table}_governed TO PUBLIC")
    classify(db, table, classes)


def explained(db, table):
    query = "SELECT column_name, access FROM weir.explain_access($1::regclass, $2::regrole)"
    return dict(db.rows(query, [table, db.acme_name]))


def test_a_later_grantee_changes_only_its_own_rows(db):
    govern(db)
    db.owner.run(f"GRANT ALL ON parent, hot TO {db.acme_name}")
    assert any("loses UPDATE on public.hot" in notice for notice in db.owner.notices)
    for statement in (
        "UPDATE hot SET org = 'acme'",
        "DELETE FROM hot",
        "INSERT INTO hot VALUES (150, 'bolt')",
        "TRUNCATE hot",
        "TRUNCATE parent",
    ):
        assert db.acme.error(statement).sqlstate == "42501", statement
    db.acme.run("INSERT INTO parent VALUES (150, 'acme')")
    assert db.acme.run("DELETE FROM parent").rowcount == 11
    assert db.rows("SELECT org, count(*) FROM parent GROUP BY 1") == [("bolt", 10)]


def test_it_keeps_its_writes_until_the_table_hides_rows(db):
    govern(db, classes={"email": "email"})
    db.owner.run(f"GRANT ALL ON parent, hot TO {db.acme_name}")
    assert db.acme.run("UPDATE hot SET customer_id = 1").rowcount == 20
    db.run("SELECT weir.classify('parent', 'org', 'tenant')")
    assert db.acme.error("UPDATE hot SET customer_id = 1").sqlstate == "42501"


def test_disabling_row_security_does_not_open_the_rows(db):
    govern(db)
    db.owner.run(f"GRANT SELECT, DELETE ON parent TO {db.acme_name}")
    assert db.acme.column("SELECT DISTINCT org FROM parent") == ["acme"]
    db.owner.run("ALTER TABLE parent DISABLE ROW LEVEL SECURITY")
    for statement in ("SELECT org FROM parent", "DELETE FROM parent"):
        assert db.acme.error(statement).sqlstate == "42501"


def test_default_privileges_do_not_open_a_new_foreign_partition(db):
    govern(db)
    db.owner.run(f"""
        ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {db.acme_name};
        CREATE FOREIGN TABLE more PARTITION OF parent FOR VALUES FROM (200) TO (300) {LAKE};
        INSERT INTO parent {rows(200)}""")
    db.run("SELECT weir.approve('more')")
    assert db.acme.error("SELECT org FROM more").sqlstate == "42501"
    assert db.acme.rows("SELECT org, count(*) FROM parent_governed GROUP BY 1") == [("acme", 20)]


def test_a_reader_of_the_lake_is_no_raw_reader_of_the_parent(db):
    attach(db)
    db.owner.run(f"GRANT SELECT ON cold TO {db.acme_name}")
    govern(db)
    assert db.acme_name not in db.value("SELECT raw_readers FROM weir.govern('parent')")
    db.owner.run(f"GRANT SELECT ON parent TO {db.acme_name}")
    assert db.acme.error("SELECT email FROM parent").sqlstate == "42501"
    assert db.acme.column("SELECT DISTINCT org FROM parent") == ["acme"]
    assert db.acme.column("SELECT DISTINCT email FROM cold") == ["[redacted]"]
    db.run("SELECT weir.classify('parent', 'id', 'secret')")
    assert db.acme.error("SELECT id FROM cold").sqlstate == "42501"


@pytest.mark.parametrize("sees_lake", [False, True])
def test_a_parent_is_scanned_by_its_heap_rows_whatever_its_owner_sees_of_the_lake(db, sees_lake):
    attach(db)
    if sees_lake:
        db.run(f"SELECT weir.grant_all_rows('{db.owner_name}', 'tenant')")
    db.owner.run("ALTER TABLE parent RENAME email TO c4")
    db.run("SELECT weir.govern('parent')")
    assert ("c4", "email", "redact") in db.rows("SELECT * FROM weir.approve('parent')")


@pytest.mark.parametrize("pushdown", ["on", "off"])
def test_a_customer_has_one_hash_in_the_heap_and_the_lake(db, pushdown):
    attach(db)
    govern(db)
    db.owner.run(f"CREATE FOREIGN TABLE other ({COLUMNS}) {LAKE}; INSERT INTO other {rows(0)}")
    classify(db, "other", CLASSES)
    db.owner.run("GRANT SELECT ON other TO PUBLIC")
    db.acme.run(f"SET weir.pushdown = {pushdown}")
    hashes = db.acme.column("SELECT DISTINCT customer_id FROM other ORDER BY 1")
    counts = "SELECT customer_id, count(*) FROM parent_governed GROUP BY 1 ORDER BY 1"
    assert db.acme.rows(counts) == [(hashed, 4) for hashed in hashes]
    assert len(hashes) == 5 and max(hashes) < 0
    join = "SELECT count(*) FROM parent_governed JOIN other USING (customer_id)"
    assert db.acme.value(join) == 5 * 4 * 2


def test_a_masking_view_does_not_pass_off_a_partition_s_masks(db):
    attach(db)
    db.owner.run("UPDATE hot SET email = 'none'")
    db.run("SELECT weir.govern('parent'); GRANT SELECT ON parent_governed TO PUBLIC")
    db.run("""
        UPDATE weir.classification SET class = 'none', scanned_at = clock_timestamp()
        WHERE relation = 'parent'::regclass; SELECT weir.approve('parent')""")
    assert "weir.masked" in db.value("SELECT pg_get_viewdef('parent_governed')")
    for statement in (
        "SELECT count(*) FROM parent_governed WHERE email LIKE 'p%'",
        "CREATE TEMP TABLE kept AS SELECT email FROM parent_governed",
    ):
        assert "masked values" in str(db.acme.error(statement)), statement


def test_explain_access_follows_each_partition_s_policy(db):
    attach(db)
    db.owner.run(f"GRANT SELECT ON cold TO {db.acme_name}")
    masked = {None: "some rows", "id": "raw", "org": "raw"}
    masked |= {"customer_id": "masked", "email": "masked"}
    assert explained(db, "parent") == masked
    db.owner.run(f"GRANT SELECT ON parent TO {db.acme_name}")
    assert explained(db, "parent") == masked | {"customer_id": "raw", "email": "raw"}
    db.owner.run("DROP TABLE hot")
    assert db.acme.rows("SELECT DISTINCT org, email FROM parent") == [("acme", "[redacted]")]
    assert explained(db, "parent") == masked
    db.run("SELECT weir.deny('cold')")
    assert set(explained(db, "parent").values()) == {"no rows", "closed"}


@pytest.mark.parametrize("attached_first", [True, False])
def test_a_parent_s_review_sees_the_keys_of_its_foreign_partitions(db, attached_first):
    db.clickhouse("CREATE TABLE e (id Int32, doc Map(String, String)) ENGINE MergeTree ORDER BY id")
    db.clickhouse("INSERT INTO e VALUES (1, {'plan': 'pro', 'mail': 'ada@example.com'})")
    db.import_table("clickhouse", "e", approve=False)
    db.run("SELECT weir.approve('clickhouse.e')")
    db.run("CREATE TABLE p (LIKE clickhouse.e) PARTITION BY LIST (id)")
    steps = [
        "ALTER TABLE p ATTACH PARTITION clickhouse.e FOR VALUES IN (1)",
        "SELECT weir.govern('p'); SELECT weir.approve('p'); GRANT SELECT ON p_governed TO PUBLIC",
    ]
    for step in steps if attached_first else [*reversed(steps), "SELECT weir.approve('p')"]:
        db.run(step)
    db.run("""
        CREATE TABLE p2 PARTITION OF p DEFAULT;
        INSERT INTO p VALUES (2, '{"plan": "pro", "mail": "bo@example.com"}')""")
    shown = {"plan": "pro", "mail": "[redacted]"}
    assert db.acme.column("SELECT doc FROM p_governed WHERE doc ->> 'plan' = 'pro'") == [shown] * 2
