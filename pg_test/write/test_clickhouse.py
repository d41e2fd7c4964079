"""INSERT into ClickHouse: exact values, sent once, at the commit."""

import pytest

from rig import clickhouse

# A ClickHouse type, values that it holds, and values that it does not.
TYPES = [
    ("Bool", ["true", "false"], ["NULL"]),
    ("Int8", ["-128", "127"], ["128"]),
    ("UInt32", ["0", "4294967295"], ["-1", "4294967296"]),
    ("UInt64", ["18446744073709551615"], ["18446744073709551616", "'NaN'"]),
    ("Int128", [str(-(2**127)), "5"], [str(2**127), "1.5"]),
    ("UInt256", [str(2**256 - 1)], ["-1", str(2**256)]),
    ("Float32", ["0.1", "'NaN'", "'-Infinity'"], []),
    ("Nullable(Float64)", ["0.1", "5e-324", "NULL"], []),
    ("Decimal(9, 2)", ["-9999999.99", "0.01"], ["'NaN'"]),
    ("Decimal(38, 10)", ["-9999999999999999999999999999.9999999999"], []),
    ("Decimal(50, 2)", ["1" * 48 + ".25"], ["0.001", "1" * 49]),
    ("LowCardinality(Nullable(String))", [r"E'a\\''b\n𝄞'", "''", "NULL", "repeat('x', 300)"], []),
    ("FixedString(2)", ["'é'"], ["'abc'"]),
    ("Enum8('a' = -3, 'b = c' = 7)", ["'a'", "'b = c'"], ["'d'"]),
    ("UUID", ["'01234567-89ab-cdef-0123-456789abcde0'"], []),
    ("IPv4", ["'10.1.2.3'"], ["'::1'", "'10.0.0.0/8'"]),
    ("IPv6", ["'2001:db8::1234:5'"], []),
    ("Date", ["'1970-01-01'", "'2149-06-06'"], ["'1969-12-31'", "'infinity'"]),
    ("Date32", ["'1900-01-01'", "'2299-12-31'"], ["'1899-12-31'"]),
    (
        "DateTime('Asia/Tokyo')",
        ["'2024-03-10 07:00:01Z'"],
        ["'2106-02-07 06:28:15.5Z'", "'1969-01-01'"],
    ),
    (
        "DateTime64(3)",
        ["'1931-01-01 00:00:00.123Z'"],
        ["'2299-12-31 23:59:59.9999Z'", "'-infinity'"],
    ),
    ("DateTime64(9)", ["'2024-01-01 00:00:00.123456Z'"], ["'2270-01-01'"]),
    ("Array(Nullable(Int32))", ["'{}'", "'{1,NULL}'"], ["NULL"]),
    ("Array(String)", ["'{a,b}'"], ["'{NULL}'"]),
    ("Map(String, Array(UInt8))", ["""'{"a": [1, 2], "b": []}'"""], ["""'{"a": [256]}'""", "'[]'"]),
    ("Tuple(d Date, f Float64)", ["""'{"d": "2024-02-29", "f": 0.1}'"""], ["""'{"f": 1}'"""]),
    ("JSON", ["""'{"a": {"b": "c"}}'"""], ["'3'"]),
]


def make(db, name, columns, engine="MergeTree ORDER BY tuple()"):
    db.clickhouse(f"CREATE TABLE {name} ({columns}) ENGINE {engine}")
    db.import_table("clickhouse", name)
    db.run(f"CREATE TABLE heap.{name} (LIKE clickhouse.{name})")
    return f"clickhouse.{name}"


@pytest.mark.parametrize(("stored", "fitting", "unfit"), TYPES, ids=[ty for ty, *_ in TYPES])
def test_a_value_is_stored_exactly_or_refused(module_db, tmp_name, stored, fitting, unfit):
    if stored == "JSON" and clickhouse.RELEASE == "24.8":
        pytest.skip("24.8 has no JSON type")
    db, table = module_db, make(module_db, tmp_name, f"c {stored}")
    for value in unfit:
        error = db.error(f"INSERT INTO {table} VALUES ({value})")
        assert error.sqlstate[:2] in ("22", "23") and 'column "c"' in str(error), error
    for target in (table, f"heap.{tmp_name}"):
        db.run(f"INSERT INTO {target} VALUES {', '.join(f'({value})' for value in fitting)}")
        db.run(f"INSERT INTO {target} TABLE {target}")
    read = "SELECT c::text FROM {} ORDER BY 1"
    assert db.rows(read.format(table)) == db.rows(read.format(f"heap.{tmp_name}"))


def test_a_transaction_s_rows_go_in_one_request_at_its_commit(module_db, tmp_name):
    db, table = module_db, make(module_db, tmp_name, "id Int32, v String DEFAULT 'theirs'")
    with db.trial():
        db.run(f"INSERT INTO {table} (id) VALUES (-1)")
    with db.connection.transaction():
        db.run(f"INSERT INTO {table} (id) SELECT generate_series(1, 20000)")
        with db.trial():
            db.run(f"INSERT INTO {table} (id) VALUES (-2)")
            assert db.error(f"TABLE {table}").sqlstate == "0A000"
        with db.connection.cursor().copy(f"COPY {table} (id) FROM STDIN") as copy:
            copy.write("20001\n20002\n")
        assert db.clickhouse(f"SELECT count() FROM {tmp_name}") == "0\n"
    stored = db.clickhouse(
        f"SELECT count(), uniqExact(id), min(id), uniq(_part), any(v) FROM {tmp_name}"
    )
    assert stored.split() == ["20002", "20002", "1", "1", "theirs"]


def test_default_among_several_rows_never_stores_null_for_the_source_s(module_db, tmp_name):
    columns = "id Int32, v Nullable(Decimal(9, 2)) DEFAULT 7, w Nullable(String)"
    db, table = module_db, make(module_db, tmp_name, columns)
    insert = f"INSERT INTO {table} VALUES (1, DEFAULT, 'a'), (2, 3, 'b')"
    for statement in (insert, f"WITH new AS ({insert}) SELECT"):
        error = db.error(statement)
        assert error.sqlstate == "0A000" and 'DEFAULT for column "v"' in str(error)
    db.run(f"INSERT INTO {table} VALUES (1, NULL, DEFAULT), (2, NULL::int, 'b')")
    db.run(f"INSERT INTO {table} VALUES (3, DEFAULT, 'c')")
    db.run(f"ALTER FOREIGN TABLE {table} ALTER v SET DEFAULT 8")
    db.run(f"INSERT INTO {table} VALUES (4, DEFAULT, 'd'), (5, 3, 'e')")
    assert db.column(f"SELECT v FROM {table} ORDER BY id") == [None, None, 7, 8, 3]


def test_rows_move_between_the_sources_in_arrow(module_db, tmp_name):
    db = module_db
    rows = "SELECT i AS id, (i / 8.0)::numeric(9,3) AS n FROM generate_series(1, 50) i"
    db.table(tmp_name, rows)
    for target, source in [("clickhouse", "iceberg"), ("iceberg", "clickhouse")]:
        select = f"SELECT id, n / 3 FROM {source}.{tmp_name} WHERE id < 9"
        insert = f"INSERT INTO {target}.{tmp_name} {select}"
        assert "Arrow batches" in db.plan(insert, "ANALYZE")
    total = "SELECT count(*), sum(n)::text FROM {}." + tmp_name
    assert db.rows(total.format("clickhouse")) == [(58, "160.875")]
    assert db.rows(total.format("iceberg"))[0][0] == 66


def test_equal_inserts_are_all_kept(module_db, tmp_name):
    engine = "MergeTree ORDER BY id SETTINGS non_replicated_deduplication_window = 9"
    table = make(module_db, tmp_name, "id Int32", engine)
    for _ in range(2):
        module_db.run(f"INSERT INTO {table} VALUES (1)")
    assert module_db.column(f"TABLE {table}") == [1, 1]


@pytest.mark.skipif(clickhouse.RELEASE == "24.8", reason="24.8 has no Dynamic type")
def test_what_is_refused(module_db, tmp_name):
    db, table = module_db, make(module_db, tmp_name, "id Int32, s String, t Dynamic")
    db.clickhouse(f"INSERT INTO {tmp_name} (id, s) VALUES (1, '\\xff')")
    for statement, sqlstate in [
        (f"UPDATE {table} SET id = 2", "0A000"),
        (f"DELETE FROM {table}", "0A000"),
        (f"TRUNCATE {table}", "0A000"),
        (f"INSERT INTO {table} (t) VALUES ('1')", "0A000"),
        (f"INSERT INTO {table} (id) VALUES (1) RETURNING s", "0A000"),
        (f"INSERT INTO {table} (s) SELECT 'a' UNION ALL SELECT s FROM {table}", "22021"),
    ]:
        assert db.error(statement).sqlstate == sqlstate, statement
    db.run(f"BEGIN; INSERT INTO {table} (id) VALUES (2)")
    db.clickhouse(f"ALTER TABLE {tmp_name} MODIFY COLUMN id Float32")
    assert db.error("COMMIT").sqlstate == "HV000"
    assert db.clickhouse(f"SELECT count() FROM {tmp_name}") == "1\n"


def test_a_commit_that_fails_half_way_says_what_it_left(db):
    db.table("t", "id int", [(1,)])
    db.run(
        f"ALTER USER MAPPING FOR PUBLIC SERVER events"
        f" OPTIONS (SET user 'tuner', SET password '{clickhouse.USERS['tuner'].password}')"
    )
    assert db.error("INSERT INTO clickhouse.t VALUES (2)").sqlstate == "42501"
    error = db.error("INSERT INTO clickhouse.t VALUES (2); INSERT INTO iceberg.t VALUES (2)")
    assert (error.sqlstate, error.diag.message_detail) == (
        "08007",
        "It has committed changes to iceberg.t.",
    )
    assert db.rows(
        "SELECT count(*) FROM iceberg.t UNION ALL SELECT count(*) FROM clickhouse.t"
    ) == [(2,), (1,)]
