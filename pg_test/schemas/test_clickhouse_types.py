"""ClickHouse columns that are declared by hand, with the types that people would choose."""

import pytest

from rig.database import approve_unmasked

# A ClickHouse type, a declared type, values that fit, and one in ClickHouse's SQL that does not.
COLUMNS = [
    ("String", "bytea", [r"\xff00fe", r"\x", r"\x61"], None),
    ("FixedString(3)", "bytea", [r"\xff0000", r"\x000102"], None),
    ("UInt64", "bigint", ["9223372036854775807", "0"], "9223372036854775808"),
    ("Int64", "integer", ["-2147483648", "5"], "2147483648"),
    ("Decimal(38, 2)", "numeric(5,2)", ["-999.99", "0.5"], "1000"),
    ("UInt8", "boolean", ["true", "false"], "2"),
    ("DateTime('UTC')", "timestamp", ["2024-03-10 07:00:01", "1999-01-01"], None),
    ("DateTime64(6)", "timestamptz(3)", ["2024-03-10 07:00:01.123Z"], "toDateTime64(1.5005, 6)"),
    ("String", "varchar", ["abc", ""], None),
    ("String", "varchar(3)", ["éèà", "a"], "'secret'"),
    ("LowCardinality(String)", "char(3)", ["a", "abc"], "'secret'"),
    ("String", "jsonb", ['{"a": [1, 2]}', '"text"', "null"], "'{'"),
    ("String", "inet", ["10.0.0.1", "::1"], "'x'"),
    ("Enum8('low' = 1, 'high' = 2, 'odd' = 3)", "level", ["high", "low"], "'odd'"),
    ("Array(UInt64)", "bigint[]", ["{1,2}", "{}"], "[1, 9223372036854775808]"),
]


@pytest.fixture(scope="module")
def db(module_db):
    module_db.run("CREATE TYPE level AS ENUM ('low', 'high')")
    return module_db


def declare(db, name, stored, declared):
    db.clickhouse(f"CREATE TABLE {name} ({stored}) ENGINE MergeTree ORDER BY tuple()")
    db.run(
        f"CREATE FOREIGN TABLE clickhouse.{name} ({declared}) SERVER events"
        f" OPTIONS (schema_name '{db.name}'); CREATE TABLE heap.{name} ({declared})"
    )
    approve_unmasked(db, f"clickhouse.{name}")
    return f"clickhouse.{name}"


@pytest.mark.parametrize(
    ("stored", "ty", "values", "unfit"), COLUMNS, ids=[f"{a} as {b}" for a, b, *_ in COLUMNS]
)
def test_a_declared_type(db, tmp_name, stored, ty, values, unfit):
    table = declare(db, tmp_name, f"id Int32, c {stored}", f"id int, c {ty}")
    literals = [f"$${value}$$::{ty}" for value in values]
    rows = ", ".join(f"({n}, {value})" for n, value in enumerate(literals))
    for target in (table, f"heap.{tmp_name}"):
        db.run(f"INSERT INTO {target} VALUES {rows}")
        db.run(f"INSERT INTO {target} SELECT id + 10, c FROM {target}")
    for query in (
        f"SELECT *, c::text FROM {table}",
        f"SELECT id FROM {table} WHERE c = {literals[0]}",
        f"SELECT id FROM {table} WHERE c < {literals[0]} OR c IN ({literals[-1]}, NULL)",
        f"SELECT c, count(c) FROM {table} GROUP BY c ORDER BY c",
        f"SELECT a.id, b.id FROM {table} a JOIN {table} b USING (c)",
        f"SELECT a.id, b.c FROM {table} a LEFT JOIN {table} b ON a.id = b.id + 10",
    ):
        db.same(query, plan="any")
    assert db.rows(f"SELECT * FROM weir.refresh('{table}')") == []
    if unfit:
        db.clickhouse(f"INSERT INTO {tmp_name} SELECT 99, {unfit}")
        for pushdown in ("on", "off"):
            with db.trial({"weir.pushdown": pushdown}):
                assert db.answer(f"TABLE {table}").sqlstate[:2] == "22"
        db.same(f"SELECT * FROM {table} WHERE id < 99", plan="any", pushdowns=["on"])


def test_a_narrowed_key_is_still_sought_in_clickhouse(db):
    table = declare(
        db, "keys", "id UInt64, ok UInt8, at DateTime", "id bigint, ok bool, at timestamp"
    )
    query = f"SELECT ok, count(*) FROM {table} WHERE id = 5 AND at > '2024-01-01' GROUP BY 1"
    (sent,) = (line for line in db.plan(query).splitlines() if "Remote SQL" in line)
    assert "t1.`id` = 5" in sent and "GROUP BY" in sent, sent


def test_bytes_count_as_bytes_in_a_column_that_a_scan_has_classed(db):
    db.clickhouse("CREATE TABLE blobs (b String) ENGINE Memory AS SELECT 'é\\xff'")
    db.run(
        "CREATE FOREIGN TABLE clickhouse.blobs (b bytea) SERVER events"
        f" OPTIONS (schema_name '{db.name}'); SELECT weir.approve('clickhouse.blobs');"
        r" CREATE TABLE heap.blobs AS SELECT '\xc3a9ff'::bytea AS b"
    )
    db.same("SELECT b, length(b), md5(b) FROM clickhouse.blobs")


@pytest.mark.parametrize(("stored", "digits"), [("DateTime", 0), ("DateTime64(2)", 2)])
def test_a_time_is_rounded_as_postgres_rounds_it(db, tmp_name, stored, digits):
    table, twin = declare(db, tmp_name, f"at {stored}", "at timestamptz"), f"heap.{tmp_name}"
    db.run(f"ALTER TABLE {twin} ALTER at TYPE timestamptz({digits})")
    fractions = ("5", "005", "499999", "999999")
    times = [f"'{year}-12-31 23:59:59.{part}Z'" for year in (1998, 2024) for part in fractions]
    rows = ", ".join(f"({time})" for time in [*times, "now()"])
    db.table(f"{tmp_name}_in", f"SELECT column1::timestamptz AS at FROM (VALUES {rows}) v")
    with db.connection.transaction():
        returned = [db.rows(f"INSERT INTO {t} VALUES {rows} RETURNING at") for t in (table, twin)]
    assert returned[0] == returned[1]
    for target in (table, twin):
        db.run(f"INSERT INTO {target} SELECT at FROM iceberg.{tmp_name}_in")
    db.same(f"SELECT at::text FROM {table}", plan="any")
    db.run(f"ALTER TABLE {table} ADD CHECK (at < '2025-01-01Z')")
    assert db.error(f"INSERT INTO {table} VALUES ({times[-1]})").sqlstate == "23514"


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        ("Enum8('a' = 1)", "Enum8('a' = 1, 'b' = 2)", "'b'"),
        ("String", "LowCardinality(Nullable(String))", "NULL"),
    ],
)
def test_a_type_whose_values_mean_the_same_keeps_its_review(db, tmp_name, before, after, new):
    table = declare(db, tmp_name, f"c {before}", "c text")
    for value in ("'a'", new):
        for target in (table, f"heap.{tmp_name}"):
            db.run(f"INSERT INTO {target} VALUES ({value})")
        db.clickhouse(f"ALTER TABLE {tmp_name} MODIFY COLUMN c {after}")
        db.same(f"TABLE {table}")
    db.run(f"SELECT weir.refresh('{table}'); SELECT weir.scan('{table}')")
    db.same(f"TABLE {table}")


def test_a_type_that_means_something_else_is_closed(db):
    table = declare(db, "other", "c Int32", "c int")
    db.clickhouse("ALTER TABLE other MODIFY COLUMN c Int64")
    assert db.error(f"TABLE {table}").sqlstate == "42501"
    assert db.column(f"SELECT change FROM weir.refresh('{table}')") == ["retyped"]
