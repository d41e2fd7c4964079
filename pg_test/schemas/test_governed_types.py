"""Masks and row filters over columns whose declared type is narrower than the source's."""

import pytest

from governed import Hash, attempt, classify, every_way
from rig.database import SERVERS

STORED = "id int, org int, small int, short text, long text, padded text, level text, doc text"
DECLARED = """id int, org smallint, small smallint, short varchar(5), long email, padded char(40),
  level level, doc jsonb"""
MISFITS = (70000, "too long", "x" * 50, "x" * 50, "secret", "{secret")
ROWS = [
    (1, 1, 7, "ann", "ann@example.com", "ann", "low", '{"a": 1}'),
    (2, 2, *MISFITS),
    (3, 70001, *MISFITS),
]
COLUMNS = ["small", "short", "long", "padded", "level", "doc"]


@pytest.fixture(scope="module")
def db(module_db):
    db = module_db
    db.run("CREATE TYPE level AS ENUM ('low', 'high')")
    db.run("CREATE DOMAIN email AS varchar(40) NOT NULL CHECK (VALUE LIKE '%@%')")
    for mask in ("redact", "hash", "partial", "truncate", "null"):
        db.run(f"INSERT INTO weir.classes VALUES ('by_{mask}', '{mask}', false)")
    db.reader = db.role("reader")
    return db


@pytest.fixture
def table(db, source, tmp_name):
    db.table(tmp_name, STORED, ROWS, sources=[source], approve=False)
    table = f"{source}.{tmp_name}"
    db.run(
        f"DROP FOREIGN TABLE {table}; CREATE FOREIGN TABLE {table} ({DECLARED})"
        f" SERVER {SERVERS[source]} OPTIONS (schema_name '{db.name}');"
        f" GRANT SELECT, INSERT ON {table} TO PUBLIC"
    )
    return table


def test_a_hidden_row_raises_nothing(db, source, table):
    classify(db, table, {})
    policy = f"SELECT weir.create_row_policy('own', '{table}', '{db.reader}', $$%s$$)"
    seen = [(1, 1, 7, "ann", "ann@example.com", "ann".ljust(40), "low", {"a": 1})]
    for condition in ("id = 1", "org = 1", "org IS NULL OR org = 1", "padded = 'ann'"):
        for way in every_way(db, db.reader, source, policy % condition):
            assert db.rows(f"TABLE {table}") == seen, way
            for test in ("small + 1 > 0", "level = 'low'", "doc ? 'a'", "small = 7"):
                assert db.value(f"SELECT count(*) FROM {table} WHERE {test}") == 1, way


@pytest.mark.parametrize("mask", ["redact", "hash", "partial", "truncate", "null"])
def test_a_masked_value_fits_its_type_and_raises_nothing(db, source, table, mask):
    classify(db, table, dict.fromkeys(["org", *COLUMNS], f"by_{mask}"))
    hashed, listed = Hash(db), ", ".join(COLUMNS)
    digests = hashed.text("ann@example.com"), hashed.text("ann").ljust(40)
    redacted = (None, "[reda", "[redacted]", "[redacted]".ljust(40), None, None)
    first = {
        "redact": redacted,
        "truncate": redacted,
        "hash": (hashed.integer(7), None, *digests, None, None),
        "partial": (None, "****", "a****@example.com", "****".ljust(40), None, None),
        "null": (None,) * 6,
    }[mask]
    for way in every_way(db, db.reader, source):
        rows = db.rows(f"SELECT {listed} FROM {table} ORDER BY id")
        assert len(rows) == 3 and rows[0] == first, way
        assert attempt(db, f"SELECT id FROM {table} WHERE level = 'low'").sqlstate == "42501"
        if mask == "hash":
            assert attempt(db, f"SELECT id FROM {table} WHERE short = 'ann'").sqlstate == "42501"
    for _ in every_way(db, db.reader, source):
        values = """4, 1, 7, 'ann', 'ann@example.com', 'ann', 'low', '{"a": 1}'"""
        assert db.rows(f"INSERT INTO {table} VALUES ({values}) RETURNING {listed}") == [first]
    db.run(f"ANALYZE {table}")


def test_an_enum_scopes_rows_and_no_policy_parses_it(db, source, table):
    classify(db, table, {"level": "tenant"})
    grant = f"SELECT weir.grant_rows('{db.reader}', 'tenant', 'low')"
    for way in every_way(db, db.reader, source, grant):
        assert db.rows(f"SELECT id, level, doc FROM {table}") == [(1, "low", {"a": 1})], way
    policy = f"SELECT weir.create_row_policy('own', '{table}', '{db.reader}', $$level = 'low'$$)"
    assert db.error(policy).sqlstate == "0A000"


def test_a_scan_masks_the_fields_of_a_document_that_is_held_as_text(db, tmp_name):
    db.run(f"""
        CREATE FOREIGN TABLE {tmp_name} (id int, b jsonb, j json, all_b jsonb[]) SERVER local_lake
          OPTIONS (create_if_missing 'true');
        GRANT SELECT ON {tmp_name} TO PUBLIC""")
    insert = (
        f"INSERT INTO {tmp_name} SELECT n, d, d::json, ARRAY[d] FROM generate_series(1, 40) n, "
    )
    db.run(f"SELECT weir.approve('{tmp_name}')")
    db.run(
        f"{insert} jsonb_build_object('plan', 'pro', 'email', 'canary' || n || '@example.com') d"
    )
    db.run(f"SELECT weir.scan('{tmp_name}'); SELECT weir.approve('{tmp_name}')")
    db.run(f"{insert} jsonb_build_object('plan', 'pro', 'later', 'canary') d")
    for way in every_way(db, db.reader, "iceberg"):
        assert set(db.column(f"SELECT b->>'plan' FROM {tmp_name}")) == {"pro"}, way
        for column in ("b", "j", "all_b"):
            assert "canary" not in str(attempt(db, f"SELECT {column} FROM {tmp_name}").rows), way
        assert attempt(db, f"SELECT b->>'later' FROM {tmp_name}").sqlstate == "42501", way


def test_json_inside_another_type_is_masked_until_a_steward_opens_it(db, tmp_name):
    t, heap = tmp_name, f"heap.{tmp_name}"
    columns = "id int, one document, b jsonb[], j json[], d document[], c tagged[]"
    db.run(f"""
        CREATE DOMAIN document AS jsonb; CREATE TYPE tagged AS (tag text, body document);
        CREATE TABLE {heap} ({columns});
        CREATE FOREIGN TABLE {t} ({columns})
          SERVER local_lake OPTIONS (create_if_missing 'true')""")

    def insert(document, rows):
        for table in (t, heap):
            db.run(f"""
                INSERT INTO {table}
                SELECT n, v, ARRAY[v], ARRAY[v::json], ARRAY[v::document], ARRAY[('a', v)::tagged]
                FROM generate_series(1, {rows}) n, CAST('{document}' AS jsonb) v""")

    insert('{"plan": "pro"}', 150)
    db.run(f"""
        SELECT weir.govern('{heap}'); SELECT weir.approve('{heap}'); SELECT weir.approve('{t}');
        GRANT SELECT ON {t}, {heap}_governed TO PUBLIC""")
    insert('{"plan": "pro", "later": "canary"}', 1)
    for way in every_way(db, db.reader, "iceberg"):
        for table in (t, f"{heap}_governed"):
            shown = db.rows(f"SELECT DISTINCT one, b::text, j::text, d::text, c::text FROM {table}")
            assert shown == [({"plan": "pro"}, None, None, None, None)], way
    db.run(f"SELECT weir.classify('{t}', 'b', 'none'), weir.classify('{t}', 'one.later', 'secret')")
    db.run(f"SELECT weir.scan('{t}')")
    for way in every_way(db, db.reader, "iceberg"):
        assert db.value(f"SELECT count(b[1] -> 'later') FROM {t}") == 1, way
        assert set(db.column(f"SELECT one ->> 'later' FROM {t}")) == {None, "[redacted]"}, way


@pytest.mark.parametrize("retyped", ["jsonb", "text", "bytea"])
def test_first_rows_and_another_type_show_no_later_key(db, tmp_name, retyped):
    db.clickhouse(f"CREATE TABLE {tmp_name} (b String) ENGINE Memory")
    db.run(f"""
        CREATE FOREIGN TABLE {tmp_name} (b jsonb) SERVER events OPTIONS (schema_name '{db.name}');
        GRANT SELECT ON {tmp_name} TO PUBLIC; SELECT weir.approve('{tmp_name}')""")
    db.run(f"""INSERT INTO {tmp_name} VALUES ('{{"plan": "pro"}}')""")
    for way in every_way(db, db.reader, "clickhouse"):
        assert db.column(f"SELECT b FROM {tmp_name}") == [{"plan": "pro"}], way
    db.run(f"SELECT weir.scan('{tmp_name}'); ALTER TABLE {tmp_name} ALTER b TYPE {retyped}")
    db.clickhouse(f"""INSERT INTO {tmp_name} VALUES ('{{"later": "canary"}}')""")
    db.run(f"SELECT weir.scan('{tmp_name}')")
    for way in every_way(db, db.reader, "clickhouse"):
        values = db.column(f"SELECT b FROM {tmp_name}")
        assert len(values) == 2 and "canary" not in str(values), way


def test_a_cut_mask_is_not_written_back(db, tmp_name):
    db.run(f"""
        CREATE FOREIGN TABLE {tmp_name} (id int, v char(5), l level) SERVER local_lake
          OPTIONS (create_if_missing 'true');
        GRANT SELECT, UPDATE ON {tmp_name} TO PUBLIC""")
    classify(db, tmp_name, {"v": "by_redact", "l": "by_redact"})
    db.run(f"INSERT INTO {tmp_name} VALUES (1, 'ann', 'low')")
    for way in every_way(db, db.reader, "iceberg"):
        for change in ("v = '[reda'", "l = NULL"):
            assert attempt(db, f"UPDATE {tmp_name} SET {change}").sqlstate == "42501", way
        changed = db.rows(f"UPDATE {tmp_name} SET v = 'bo', l = 'high' RETURNING *")
        assert changed == [(1, "[reda", None)], way
