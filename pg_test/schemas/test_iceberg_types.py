"""An Iceberg table holds an ordinary Postgres column, and gives it back under its declared type."""

import pytest

from lake.peers import lake_on
from rig.database import approve_unmasked

TYPES = """
CREATE TYPE mood AS ENUM ('sad', 'so, "so"', 'happy');
CREATE TYPE pair AS (d date, f float8);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE DOMAIN code AS varchar(3) CHECK (VALUE ~ '^[a-z]+$');
CREATE DOMAIN cheer AS mood CHECK (VALUE <> 'sad');
CREATE DOMAIN document AS jsonb;
CREATE DOMAIN numbers AS int[];
"""
# A declared type, the Iceberg type that holds it, and values.
COLUMNS = [
    ("smallint", "int", ["-32768", "7", "32767"]),
    ("varchar(3)", "string", ["éèà", "", "a "]),
    ("char(3)", "string", ["a", "", "éèà"]),
    ("jsonb", "string", ['{"b": [1.50, null], "a": "é"}', '"text"', "null"]),
    ("json", "string", ['{"b":1,  "b":2}']),
    ("inet", "string", ["10.0.0.1", "9.1.0.0/16", "::1"]),
    ("cidr", "string", ["10.0.0.0/8"]),
    ("macaddr", "string", ["08:00:2b:01:02:03"]),
    ("mood", "string", ["happy", "sad", 'so, "so"']),
    ("interval", "string", ["1 year -2 days 03:04:05.678", "-1 microsecond", "30 days", "1 mon"]),
    ("timestamp(3)", "timestamp", ["2024-02-03 04:05:06.7896", "1969-12-31 23:59:59.001"]),
    ("timestamptz(0)", "timestamptz", ["2024-02-03 04:05:06.7+02"]),
    ("time(1)", "time", ["04:05:06.78"]),
    ("timetz", "string", ["04:05:06+02"]),
    ("numeric(50,2)", "string", ["1" * 45 + ".25", "NaN", "3"]),
    ("bit(3)", "string", ["101"]),
    ("money", "string", ["-1234.56"]),
    ("daterange", "string", ["[2024-02-03,2024-03-02)", "empty"]),
    ("tsvector", "string", ["a:1 b:2"]),
    ("box", "string", ["(0.1,0.30000000000000004),(2,3)"]),
    ("pair", "string", ["(2024-02-03,0.30000000000000004)"]),
    ("positive", "int", ["3", "1"]),
    ("code", "string", ["abc", "a"]),
    ("cheer", "string", ["happy"]),
    ("document", "string", ['{"a": 1}']),
]
UNORDERED = ("json", "box", "cheer")


@pytest.fixture(scope="module")
def lake(module_db):
    module_db.run(TYPES)
    with lake_on(module_db, "local_lake") as lake:
        yield lake


def declared_types(db, table):
    listed = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attnum > 0"
    return db.column(f"{listed} AND attrelid = '{table}'::regclass ORDER BY attnum")


@pytest.mark.parametrize(("ty", "stored", "values"), COLUMNS, ids=[ty for ty, *_ in COLUMNS])
def test_a_column_and_an_array_of_it(lake, tmp_name, ty, stored, values):
    db, table = lake.db, f"iceberg.{tmp_name}"
    lake.create(tmp_name, f"id int, c {ty}, a {ty}[]")
    assert declared_types(db, table) == declared_types(db, f"heap.{tmp_name}")
    fields = lake.load(tmp_name).schema().fields
    assert [str(field.field_type) for field in fields] == ["int", stored, f"list<{stored}>"]
    literals = [f"$${value}$$::{ty}" for value in values] + [f"NULL::{ty}"]
    rows = ", ".join(f"({n}, {v}, ARRAY[{v}, NULL])" for n, v in enumerate(literals))
    db.run("SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard")
    db.run("SET extra_float_digits = 0")
    lake.both(f"INSERT INTO @{tmp_name} VALUES {rows}")
    db.run("RESET DateStyle; RESET IntervalStyle; RESET extra_float_digits")
    lake.both(f"INSERT INTO @{tmp_name} SELECT id + 10, c, a FROM @{tmp_name}")
    lake.both(f"UPDATE @{tmp_name} SET id = -id, a = ARRAY[c] WHERE id >= 10")
    db.run(f"ANALYZE {table}")
    queries = [f"TABLE {table}", f"SELECT count(c), count(a[1]), max(c::text) FROM {table}"]
    if ty not in UNORDERED:
        queries += [
            f"SELECT id FROM {table} WHERE c = {literals[0]} OR c > {literals[-2]}",
            f"SELECT id FROM {table} WHERE c IN ({literals[0]}, {literals[-2]})",
            f"SELECT id FROM {table} WHERE a = ARRAY[{literals[0]}]",
            f"SELECT id FROM {table} ORDER BY c, id",
            f"SELECT count(*) FROM {table} GROUP BY c",
            f"SELECT t.id, h.id FROM {table} t JOIN heap.{tmp_name} h USING (c)",
        ]
    for query in queries:
        db.same(query, plan="any")


def test_an_array_of_a_domain_over_an_array(lake):
    lake.create("nested", "n numbers, m numbers[]")
    lake.both("""INSERT INTO @nested VALUES ('{1,2}', '{"{1}","{2,3}"}')""")
    lake.db.same("SELECT n, m, n[2], (m[2])[1] FROM iceberg.nested", plan="any")


@pytest.mark.parametrize(
    ("ty", "value"), [("smallint", "7"), ("varchar(3)", "'7'"), ("positive", "7")]
)
def test_a_filter_reaches_the_files(lake, tmp_name, ty, value):
    lake.create(tmp_name, f"c {ty}")
    for n in (1, 7, 9):
        lake.both(f"INSERT INTO @{tmp_name} VALUES ('{n}')")
    query = f"SELECT c FROM iceberg.{tmp_name} WHERE c = {value}"
    assert len(lake.db.same(query).rows) == 1
    assert "1 of 3" in lake.db.plan(query, "ANALYZE")


def test_a_type_is_not_narrowed_over_stored_rows(lake):
    lake.create("narrow", "v varchar(5), n int, s smallint")
    for action in ("v TYPE varchar(3)", "n TYPE smallint"):
        assert lake.db.error(f"ALTER TABLE iceberg.narrow ALTER {action}").sqlstate == "0A000"
    lake.db.run("ALTER TABLE iceberg.narrow ALTER v TYPE varchar(9), ALTER s TYPE int")
    assert lake.db.rows("SELECT * FROM weir.refresh('iceberg.narrow')") == []


PARENT = """id int, day date, s smallint, v varchar(8), c char(2), j jsonb, ip inet, m mood,
  i interval, t timestamp(3), p positive, ms mood[]"""


def partitioned(lake, name, options="create_if_missing 'true'"):
    db = lake.db
    db.run(f"""
        CREATE TABLE heap.{name} ({PARENT});
        CREATE TABLE iceberg.{name} ({PARENT}) PARTITION BY RANGE (day);
        CREATE TABLE {name}_new PARTITION OF iceberg.{name} DEFAULT;
        CREATE FOREIGN TABLE {name}_old PARTITION OF iceberg.{name}
          FOR VALUES FROM (MINVALUE) TO ('2024-01-01')
          SERVER local_lake OPTIONS (schema_name '{db.name}', {options})""")
    approve_unmasked(db, f"{name}_old")
    lake.both(f"""
        INSERT INTO @{name} SELECT n, date '2023-12-28' + n, n, 'v' || n, n::text,
          jsonb_build_object('n', n), inet '10.0.0.0' + n, 'happy', n * interval '1 day 1 ms',
          timestamp '2024-01-01' + n * interval '1.5 ms', n, '{{sad,happy}}'
        FROM generate_series(1, 6) n""")


def test_a_parent_has_a_lake_partition_that_follows_its_columns(lake):
    db = lake.db
    partitioned(lake, "orders")
    db.same("TABLE iceberg.orders", plan="any")
    db.same("SELECT m, sum(s), sum(i), max(j->>'n') FROM iceberg.orders GROUP BY 1", plan="any")
    assert db.rows("SELECT * FROM weir.refresh('orders_old')") == []
    for action in ("ADD note varchar(5)", "RENAME v TO w", "DROP s", "ADD s mood"):
        lake.both(f"ALTER TABLE @orders {action}")
        approve_unmasked(db, "orders_old")
        db.same("TABLE iceberg.orders", plan="any")
    lake.both("INSERT INTO @orders (id, day, note, s) VALUES (9, '2020-01-01', 'new', 'sad')")
    db.same("TABLE iceberg.orders", plan="any")
    assert db.error("ALTER TABLE iceberg.orders ADD n int DEFAULT 1").sqlstate == "0A000"


def test_a_parent_gives_no_column_to_a_partition_whose_source_lacks_it(lake):
    db = lake.db
    partitioned(lake, "sales")
    db.run("SELECT weir.unmanage('sales_old')")
    error = db.error("ALTER TABLE iceberg.sales ADD note text")
    assert error.sqlstate == "42703" and "weir.manage" in error.diag.message_hint
    db.run("SELECT weir.manage('sales_old')")
    lake.both("ALTER TABLE @sales ADD note text")
    approve_unmasked(db, "sales_old")
    db.same("TABLE iceberg.sales", plan="any")
