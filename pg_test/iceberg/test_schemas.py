"""Types, schema evolution, defaults, imported files and time travel."""

import gzip
import json
import struct
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from lake.checks import rows_every_way
from lake.writer import Table, column, list_of, map_of, struct_of

ID = column(1, "id", "long")
UUID = uuid.UUID("f79c3e09-677c-4bbd-a479-3f349cb785e7")
MOMENT = datetime(1969, 12, 31, 23, 59, 58, 120000)
# Iceberg's type, Arrow's, a value, the same as a default, and the same in Postgres.
PRIMITIVES = [
    ("boolean", pa.bool_(), True, True, "true"),
    ("int", pa.int32(), -7, -7, "-7"),
    ("long", pa.int64(), -(2**63), -(2**63), "'-9223372036854775808'::int8"),
    ("float", pa.float32(), 0.1, 0.1, "0.1::real"),
    ("double", pa.float64(), 0.342343242342342, 0.342343242342342, "0.342343242342342::float8"),
    ("decimal(9, 2)", pa.decimal128(9, 2), Decimal("-0.05"), "-0.05", "-0.05"),
    ("decimal(18, 8)", pa.decimal128(18, 8), Decimal("1E-8"), "1E-8", "0.00000001"),
    ("decimal(38, 1)", pa.decimal128(38, 1), Decimal("9" * 37 + ".9"), *["9" * 37 + ".9"] * 2),
    ("date", pa.date32(), date(11, 3, 5), "0011-03-05", "'0011-03-05'::date"),
    ("time", pa.time64("us"), time(23, 0, 1, 500), "23:00:01.0005", "'23:00:01.0005'::time"),
    ("timestamp", pa.timestamp("us"), MOMENT, MOMENT.isoformat(), f"'{MOMENT}'::timestamp"),
    ("timestamp_ns", pa.timestamp("ns"), MOMENT, MOMENT.isoformat(), f"'{MOMENT}'::timestamp"),
    *(
        (name, pa.timestamp(unit, "UTC"), MOMENT, f"{MOMENT}+00:00", f"'{MOMENT}Z'::timestamptz")
        for name, unit in [("timestamptz", "us"), ("timestamptz_ns", "ns")]
    ),
    ("string", pa.string(), 'é"\\\n😀', 'é"\\\n😀', "E'é\"\\\\\\n😀'::text"),
    ("uuid", pa.binary(16), UUID.bytes, str(UUID), f"'{UUID}'::uuid"),
    ("fixed[2]", pa.binary(2), b"\0\xff", "00FF", "'\\x00ff'::bytea"),
    ("binary", pa.binary(), b"\0\xff" * 9, "00ff" * 9, f"'\\x{'00ff' * 9}'::bytea"),
]


@pytest.fixture
def new(module_db, tmp_name):
    return lambda *fields, **more: Table(
        f"{module_db.directory}/{tmp_name}", [ID, *fields], version=3, **more
    )


@pytest.fixture
def read(module_db, tmp_name):
    """Attaches a table, and gives the rows of a select list in the order of `id`."""

    def rows(table, columns="*", where="true"):
        if not module_db.value("SELECT to_regclass($1)", [tmp_name]):
            table.attach(module_db, tmp_name)
        query = f"SELECT {columns} FROM {tmp_name} WHERE {where} ORDER BY id"
        return rows_every_way(module_db, query)

    return rows


@pytest.mark.parametrize("shape", ["plain", "array", "struct"])
def test_every_primitive_stored_and_as_a_default(module_db, new, read, shape):
    table = new()
    table.commit(table.data(pa.table({"id": [1]})))
    fields, stored, expected = [], {"id": [2, 3]}, []
    for at, (name, arrow, value, default, postgres) in enumerate(PRIMITIVES):
        id = 10 + 2 * at
        if shape == "array":
            name, arrow, postgres = (
                list_of(id + 1, name),
                pa.list_(arrow),
                f"ARRAY[{postgres}, NULL]",
            )
            value, default = [value, None], [default, None]
        elif shape == "struct":
            name, arrow = struct_of(column(id + 1, "v", name, default)), pa.struct({"v": arrow})
            value, default, postgres = {"v": value}, {}, f"jsonb_build_object('v', {postgres})"
        fields.append(column(id, f"c{at}", name, default))
        stored[f"c{at}"] = pa.array([value, None], arrow)
        expected.append(postgres)
    table.evolve(ID, *fields)
    table.commit(table.data(pa.table(stored)))
    table.commit(table.data(pa.table(stored), use_dictionary=False, store_decimal_as_integer=True))

    (values,) = rows_every_way(module_db, f"SELECT {', '.join(expected)}")
    nulls = ("3", *[None] * len(values))
    assert read(table) == [("1", *values), ("2", *values), ("2", *values), nulls, nulls]
    all_equal = " AND ".join(f"c{at} = {value}" for at, value in enumerate(expected))
    assert read(table, "id", all_equal) == [("1",), ("2",), ("2",)]


def test_columns_follow_their_ids(new, read):
    table = new(column(2, "a", "string"), column(3, "b", "string"), column(4, "gone", "string"))
    table.commit(table.data(pa.table({"id": [1], "a": ["was a"], "b": ["was b"], "gone": ["x"]})))
    table.evolve(
        column(2, "b", "string"), column(5, "gone", "string"), ID, column(3, "a", "string")
    )
    table.commit(table.data(pa.table({"a": ["new a"], "gone": ["y"], "id": [2], "b": ["new b"]})))
    assert read(table) == [("was a", None, "1", "was b"), ("new b", "y", "2", "new a")]
    assert read(table, "id", "a = 'was b' AND gone IS NULL") == [("1",)]


def test_promotions(new, read):
    old = ["int", "float", "decimal(4, 1)", "date", list_of(9, "int")]
    promoted = ["long", "double", "decimal(30, 1)", "timestamp", list_of(9, "long")]
    table = new(*(column(2 + at, f"c{at}", name) for at, name in enumerate(old)))
    types = [pa.int32(), pa.float32(), pa.decimal128(4, 1), pa.date32(), pa.list_(pa.int32())]
    values = [-5, 0.5, Decimal("-1.5"), date(1969, 1, 2), [1]]
    stored = {f"c{at}": pa.array([value], types[at]) for at, value in enumerate(values)}
    table.commit(table.data(pa.table({"id": [1]} | stored)))
    table.evolve(ID, *(column(2 + at, f"c{at}", name) for at, name in enumerate(promoted)))
    row = ("1", "-5", "0.5", "-1.5", "1969-01-02 00:00:00", "{1}")
    assert read(table, "*", "c0 = -5 AND c1 = 0.5 AND c2 = -1.5 AND c3 = '1969-01-02'") == [row]
    assert read(table, "id", "c0 > 0 OR c3 > '1969-01-02'") == []


def test_nested_fields_follow_their_ids(new, read):
    def fields(*members):
        return [
            column(2, "items", list_of(3, struct_of(*members))),
            column(4, "only", struct_of(column(members[-1]["id"] + 50, "x", "long"))),
            column(5, "by_number", map_of(6, "int", list_of(8, "double"))),
        ]

    table = new(*fields(column(10, "a", "int"), column(11, "b", "string"), column(12, "c", "long")))
    item = pa.struct({"a": pa.int32(), "b": pa.string(), "c": pa.int64()})
    numbers = pa.map_(pa.int32(), pa.list_(pa.float64()))
    stored = {
        "id": [1, 2],
        "items": pa.array([[{"a": 1, "b": "x", "c": 2}, None], []], pa.list_(item)),
        "only": [{"x": 1}, None],
        "by_number": pa.array([[(-1, [float("nan"), 1e20, None])], None], numbers),
    }
    table.commit(table.data(pa.table(stored)))
    members = column(11, "a", "string"), column(10, "b", "long"), column(13, "c", "int", default=9)
    table.evolve(ID, *fields(*members))
    numbers = f'{{"-1": ["NaN", {10**20}, null]}}'
    first = ("1", '[{"a": "x", "b": 1, "c": 9}, null]', '{"x": null}', numbers)
    assert read(table) == [first, ("2", "[]", None, None)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, p ->> 'a', p -> 'q' -> 'c' FROM nested",
        "SELECT id, p #>> '{q,d}', p -> 'no', p -> 'q' ? 'c' FROM nested WHERE p ->> 'b' = 'y'",
        "SELECT p FROM nested WHERE p ->> 'a' = '1'",
        "SELECT p -> 'q' FROM nested WHERE p -> 'q' ->> 'c' = '2'",
        "SELECT id, p IS NULL, p ->> 0, p ->> 'a' FROM nested",
        "SELECT r ->> 'b' FROM (SELECT p AS r FROM nested WHERE p ->> 'a' = '1' LIMIT 9) s",
        "SELECT p FROM nested WHERE p ->> 'a' = '1' UNION ALL SELECT p -> 'q' FROM nested",
        "SELECT x.p, y.p ->> 'b' FROM nested x JOIN nested y ON x.p ->> 'a' = y.p ->> 'a'",
        "WITH w AS (SELECT p FROM nested WHERE p ->> 'a' = '1') TABLE w UNION ALL TABLE w",
        "SELECT jsonb_pretty(p), lag(p) OVER (ORDER BY id) FROM nested WHERE p ->> 'b' > ''",
    ],
)
def test_reading_some_members_changes_no_answer(module_db, query):
    if "nested" not in module_db.tables:
        points = [{"a": 1, "b": "x", "q": {"c": 2, "d": "z"}}, {"a": 3, "b": "y", "q": None}, None]
        module_db.table("nested", pa.table({"id": [1, 2, 3], "p": points}), sources=["iceberg"])
    assert module_db.same(query, plan="any").rows


def test_imported_files_use_the_name_mapping_and_partition(new, read):
    mapping = [
        {"field-id": 1, "names": ["id", "old_id"]},
        {"field-id": 3, "names": ["p"], "fields": [{"field-id": 4, "names": ["was_x"]}]},
        {"field-id": 5, "names": ["at"]},
    ]
    table = new(
        column(2, "region", "string"),
        column(3, "p", struct_of(column(4, "x", "long"))),
        column(5, "at", "timestamptz"),
        properties={"schema.name-mapping.default": json.dumps(mapping)},
    )
    table.partition_by(("identity", "region"))
    times = [datetime(1500, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, 1, 1, 1, 1000, tzinfo=UTC)]
    stored = {
        "old_id": pa.array([1, 2], pa.int16()),
        "p": [{"was_x": 5, "x": 6}, None],
        "at": times,
    }
    in_millis = pa.table({"id": [3], "at": pa.array(times[1:], pa.timestamp("ms", "UTC"))})
    table.commit(
        table.data(pa.table(stored), ["eu"], ids=False, use_deprecated_int96_timestamps=True),
        table.data(in_millis, [None], ids=False),
    )
    assert read(table) == [
        ("1", "eu", '{"x": 5}', "1500-01-01 00:00:00+00"),
        ("2", "eu", None, "9999-01-01 01:01:01.001+00"),
        ("3", None, None, "9999-01-01 01:01:01.001+00"),
    ]
    assert read(table, "id", "at > '9000-01-01' AND region IS NULL") == [("3",)]


def test_nanoseconds_round_down(new, read):
    table = new(column(2, "at", "timestamp_ns"), column(3, "nothing", "unknown"))
    table.commit(table.data(pa.table({"id": [1, 2], "at": pa.array([-1, 1999], "timestamp[ns]")})))
    first, second = "1969-12-31 23:59:59.999999", "1970-01-01 00:00:00.000001"
    assert read(table) == [("1", first, None), ("2", second, None)]
    assert read(table, "id", f"at = '{first}' OR at > '{second}'") == [("1",)]


def test_variants(new, read):
    names = b"\x01\x02\x00\x01\x02ab"
    values = {
        b"\x00": "null",
        b"\x0c\xff": "-1",
        b"\x20\x02" + struct.pack("<i", -5): "-0.05",
        b"\x2c" + struct.pack("<i", -719163): '"0001-12-31 BC"',
        b"\x09hi": '"hi"',
        b"\x02\x02\x00\x01\x01\x00\x06\x04\x03\x01\x00\x01\x08": '{"a": [false], "b": true}',
    }
    table = new(column(2, "v", "variant"))
    stored = [*({"metadata": names, "value": value} for value in values), None]
    table.commit(table.data(pa.table({"id": range(len(stored)), "v": stored})))
    assert read(table, "v") == [(text,) for text in [*values.values(), None]]


def test_variants_that_duckdb_shredded(new, read):
    values = [{"a": 1, "b": ["x", 2], "c": {"d": True}}, {"a": "text", "e": 1.5}, {}, [1], "s", 7]
    table = new(column(2, "v", "variant"))
    file = table.data(pa.table({"id": range(len(values))}), metrics=False)
    listed = ", ".join(f"({id}, '{json.dumps(value)}')" for id, value in enumerate(values))
    duckdb.connect().execute(
        f"COPY (SELECT id::int8 AS id, v::json::variant AS v FROM (VALUES {listed}) t(id, v))"
        f" TO '{file.path}' (FIELD_IDS {{id: 1, v: 2}},"
        " SHREDDING {v: 'STRUCT(a BIGINT, b TEXT[])'})"
    )
    assert b"typed_value" in Path(file.path).read_bytes()
    table.commit(file.but(file_size_in_bytes=Path(file.path).stat().st_size))
    assert [json.loads(text) for (text,) in read(table, "v")] == values


def test_an_unsupported_column_is_left_out(module_db, new, read):
    table = new(column(2, "shape", "geometry"), column(3, "shapes", list_of(4, "geography")))
    table.commit(table.data(pa.table({"id": [1], "shape": [b"\x01"]})))
    assert read(table) == [("1",)]
    assert any("shapes" in notice for notice in module_db.notices)


def test_a_table_without_snapshots_is_empty(new, read):
    assert read(new()) == []


@pytest.mark.parametrize("codec", ["null", "deflate"])
def test_compressed_metadata(module_db, new, read, codec):
    table = new(avro_codec=codec)
    table.commit(table.data(pa.table({"id": [1]})))
    assert read(table) == [("1",)]
    table.commit(table.data(pa.table({"id": [2]})))
    table.put(table.metadata_path, gzip.compress(json.dumps(table.metadata()).encode()))
    assert read(table) == [("1",), ("2",)]


def test_zstandard_manifests(module_db, tmp_name):
    properties = {"write.avro.compression-codec": "zstd"}
    module_db.table(tmp_name, pa.table({"id": [1]}), sources=["iceberg"], properties=properties)
    assert module_db.same(f"TABLE {tmp_name}").rows == [("1",)]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_codecs_and_encodings(new, read, codec):
    table = new(column(2, "s", "string"))
    texts = [None if n % 7 == 0 else f"{n * 7919 % 3001:020}" for n in range(9000)]
    rows = pa.table({"id": range(9000), "s": texts})
    delta = {"id": "DELTA_BINARY_PACKED", "s": "DELTA_BYTE_ARRAY"}
    table.commit(
        table.data(rows[:3000], compression=codec, dictionary_pagesize_limit=500),
        table.data(rows[3000:6000], compression=codec, data_page_version="2.0", data_page_size=99),
        table.data(rows[6000:], compression=codec, use_dictionary=False, column_encoding=delta),
    )
    assert read(table, "s") == [(text,) for text in texts]


@pytest.fixture
def history(module_db, new, tmp_name):
    """Snapshot n adds row n on 1 January 2020 + n."""
    table = new()
    for n in (1, 2, 3):
        moment = datetime(2020 + n, 1, 1, tzinfo=UTC)
        table.commit(table.data(pa.table({"id": [n]})), time_ms=int(moment.timestamp() * 1000))
    table.refs["first"] = {"snapshot-id": 1, "type": "tag"}
    table.refs["audit"] = {"snapshot-id": 2, "type": "branch"}
    table.attach(module_db, tmp_name)
    return table


@pytest.mark.parametrize(
    ("option", "as_of", "expected"),
    [
        (None, "2022-01-01 00:00Z", "2"),
        (None, "2021-12-31 23:59:59.999999Z", "1"),
        (None, "2020-06-01", "no snapshot as old as"),
        ("snapshot_id '2'", None, "2"),
        ("snapshot_id '9'", None, "snapshot 9 does not exist"),
        ("ref 'first'", None, "1"),
        ("ref 'audit'", None, "2"),
        ("ref 'audit'", "2021-06-01", "1"),
        ("ref 'main'", None, "3"),
        ("ref 'nope'", None, '"nope" does not exist'),
    ],
)
def test_time_travel(module_db, history, tmp_name, option, as_of, expected):
    with module_db.trial({"weir.as_of": as_of} if as_of else {}):
        if option:
            module_db.run(f"ALTER FOREIGN TABLE {tmp_name} OPTIONS (ADD {option})")
        answer = module_db.answer(f"SELECT max(id + 0) FROM {tmp_name}")
    assert answer.rows == [(expected,)] if expected.isdigit() else expected in answer.message


@pytest.mark.parametrize(("level", "later"), [("REPEATABLE READ", 3), ("READ COMMITTED", 4)])
def test_isolation(module_db, history, tmp_name, level, later):
    count = f"SELECT count(*) FROM {tmp_name}"
    with module_db.connection.transaction():
        module_db.run(f"SET TRANSACTION ISOLATION LEVEL {level}")
        assert module_db.value(count) == 3
        history.commit(history.data(pa.table({"id": [4]})))
        assert module_db.value(count) == later
    assert module_db.value(count) == 4
