"""Every ClickHouse type, engine and name, as Postgres sees it."""

import json

import pytest

from rig import clickhouse

INT256_MIN = str(-(2**255))
UINT256_MAX = str(2**256 - 1)
UUID = "00010203-0405-0607-0809-0a0b0c0d0e0f"
ENUM = r"Enum8('b' = 1, 'a, (b' = 2, 'it\'s' = -3)"

# ClickHouse's type, Postgres's type, and values as ClickHouse reads them and as Postgres does.
TYPES = [
    ("Bool", "boolean", {"true": "t", "false": "f"}),
    ("Int8", "smallint", {"-128": "-128", "127": "127"}),
    ("UInt8", "smallint", {"0": "0", "255": "255"}),
    ("UInt16", "integer", {"65535": "65535", "1": "1"}),
    ("UInt32", "bigint", {"4294967295": "4294967295", "1": "1"}),
    ("Int64", "bigint", {str(-(2**63)): str(-(2**63)), "7": "7"}),
    ("UInt64", "numeric(20,0)", {str(2**64 - 1): str(2**64 - 1), "7": "7"}),
    ("Int128", "numeric", {f"'{-(2**127)}'": str(-(2**127)), "7": "7"}),
    ("UInt128", "numeric", {f"'{2**128 - 1}'": str(2**128 - 1), "7": "7"}),
    ("Int256", "numeric", {f"'{INT256_MIN}'": INT256_MIN, "7": "7"}),
    ("UInt256", "numeric", {f"'{UINT256_MAX}'": UINT256_MAX, "7": "7"}),
    ("Float32", "real", {"0.1": "0.1", "nan": "NaN", "-inf": "-Infinity"}),
    ("BFloat16", "real", {"1.5": "1.5", "-2": "-2"}),
    ("Decimal(5, 2)", "numeric(5,2)", {"'-999.99'": "-999.99", "'0.1'": "0.10"}),
    ("Decimal(18, 18)", "numeric(18,18)", {f"'-0.{'9' * 18}'": f"-0.{'9' * 18}", "0": "0"}),
    ("Decimal(38, 4)", "numeric(38,4)", {f"'{'9' * 34}'": "9" * 34, "'0.5'": "0.5"}),
    ("Decimal(76, 3)", "numeric", {f"'-{'9' * 73}.999'": f"-{'9' * 73}.999", "'1.5'": "1.500"}),
    ("LowCardinality(Nullable(String))", "text", {"'é'": "é", "''": "", "NULL": None}),
    ("FixedString(3)", "text", {"'abc'": "abc", "'a'": "a", "''": ""}),
    ("LowCardinality(FixedString(2))", "text", {"'é'": "é", "'a'": "a"}),
    (ENUM, "text", {"'b'": "b", "'a, (b'": "a, (b", r"'it\'s'": "it's"}),
    (f"Nullable({ENUM})", "text", {"'b'": "b", "NULL": None}),
    ("UUID", "uuid", {f"'{UUID}'": UUID, f"'ff{UUID[2:-2]}00'": f"ff{UUID[2:-2]}00"}),
    ("IPv4", "inet", {"'10.0.0.1'": "10.0.0.1", "'9.0.0.0'": "9.0.0.0"}),
    (
        "Nullable(IPv6)",
        "inet",
        {"'::ffff:1.2.3.4'": "::ffff:1.2.3.4", "'2001:db8::1'": "2001:db8::1", "NULL": None},
    ),
    ("Date", "date", {"'1970-01-01'": "1970-01-01", "'2149-06-06'": "2149-06-06"}),
    ("Date32", "date", {"'1900-01-01'": "1900-01-01", "'2299-12-31'": "2299-12-31"}),
    (
        "DateTime('Asia/Tokyo')",
        "timestamp with time zone",
        {"'2024-01-01 09:00:00'": "2024-01-01 00:00Z", "4294967295": "2106-02-07 06:28:15Z"},
    ),
    (
        "Nullable(DateTime64(3, 'Asia/Kolkata'))",
        "timestamp with time zone",
        {"'1969-12-31 05:30:00.5'": "1969-12-31 00:00:00.5Z", "NULL": None},
    ),
    (
        "DateTime64(9, 'UTC')",
        "timestamp with time zone",
        {
            "'1969-12-31 23:59:59.999999999'": "1969-12-31 23:59:59.999999Z",
            "'2024-01-01 00:00:00.000001001'": "2024-01-01 00:00:00.000001Z",
            "'2024-01-01 00:00:00.000001999'": "2024-01-01 00:00:00.000001Z",
        },
    ),
    ("Time", "interval", {"'-100:00:01'": "-100:00:01", "'12:00:00'": "12:00"}),
    ("Nullable(Time64(3))", "interval", {"'01:02:03.5'": "01:02:03.5", "NULL": None}),
    ("IntervalQuarter", "interval", {"toIntervalQuarter(5)": "15 months"}),
    ("SimpleAggregateFunction(max, Nullable(Int32))", "integer", {"5": "5", "NULL": None}),
    ("Array(Nullable(UInt8))", "smallint[]", {"[1, NULL]": "{1,NULL}", "[]": "{}"}),
    ("Array(LowCardinality(String))", "text[]", {"['a,b', '']": '{"a,b",""}'}),
    (f"Array({ENUM})", "text[]", {"['b']": "{b}"}),
    ("Array(UInt64)", "numeric(20,0)[]", {f"[{2**64 - 1}]": f"{{{2**64 - 1}}}"}),
    ("Array(Decimal(12, 2))", "numeric(12,2)[]", {"[-1.5]": "{-1.50}"}),
    ("Array(Int256)", "numeric[]", {"[-5]": "{-5}"}),
    ("Array(Nullable(UUID))", "uuid[]", {f"['{UUID}', NULL]": f"{{{UUID},NULL}}"}),
    ("Array(IPv4)", "inet[]", {"['1.2.3.4']": "{1.2.3.4}"}),
    ("Array(Date)", "date[]", {"['2024-02-29']": "{2024-02-29}"}),
    ("Array(DateTime('UTC'))", "timestamp with time zone[]", {"[60]": "{1970-01-01T00:01Z}"}),
    ("Array(Array(Nullable(Int8)))", "jsonb", {"[[1, NULL], []]": "[[1, null], []]"}),
    (
        "Map(String, Array(Float64))",
        "jsonb",
        {"""map('a"', [nan, -inf, 0.1])""": r'{"a\"": ["NaN", "-Infinity", 0.1]}', "map()": "{}"},
    ),
    (
        "Map(UInt64, Decimal(9, 2))",
        "jsonb",
        {f"map({2**64 - 1}, 1.5, 1, 2, 1, 3)": f'{{"{2**64 - 1}": 1.50, "1": 2.00}}'},
    ),
    (
        "Tuple(Bool, Nullable(String), Date)",
        "jsonb",
        {"(true, NULL, 1)": '[true, null, "1970-01-02"]'},
    ),
    (
        f"Tuple(`a b` DateTime('Asia/Tokyo'), `c,'` Tuple(ip IPv4, e {ENUM}), u UUID)",
        "jsonb",
        {
            f"(0, ('1.2.3.4', 'b'), '{UUID}')": json.dumps(
                {"a b": "1970-01-01T00:00:00+00:00", "c,'": {"ip": "1.2.3.4", "e": "b"}, "u": UUID}
            )
        },
    ),
    (
        "JSON(a.b UInt64, SKIP x)",
        "jsonb",
        {"""'{"a":{"b":9007199254740993},"c":[1]}'""": '{"a":{"b":9007199254740993},"c":[1]}'},
    ),
    ("Variant(Int64, String)", "jsonb", {"1::Int64": "1", "'a'": '"a"', "NULL": None}),
    ("Dynamic", "jsonb", {"[1, 2]": "[1, 2]", "NULL": None}),
    ("Point", "jsonb", {"(1.5, 2)": "[1.5, 2]"}),
]
if clickhouse.RELEASE == "24.8":
    LATER = ("BFloat16", "Time", "Nullable(Time64", "JSON", "Variant", "Dynamic")
    TYPES = [each for each in TYPES if not each[0].startswith(LATER)]


def make(db, name, definition, values=None):
    db.clickhouse(f"CREATE TABLE {name} {definition}")
    if values:
        db.clickhouse(f"INSERT INTO {name} VALUES {values}")
    db.import_table("clickhouse", name)
    db.tables[name] = ["clickhouse"]


@pytest.fixture(scope="module")
def typed(module_db):
    """One table with a column of each type, and its copy in the heap."""
    db = module_db
    columns = ", ".join(f"c{at} {remote}" for at, (remote, _, _) in enumerate(TYPES))
    clickhouse.query(
        f"CREATE TABLE typed (id Int32, {columns}) ENGINE MergeTree ORDER BY id",
        database=db.clickhouse_database,
        **({"enable_time_time64_type": "1"} if clickhouse.RELEASE == "25.8" else {}),
    )
    columns = ", ".join(f"c{at} {local}" for at, (_, local, _) in enumerate(TYPES))
    db.run(f"CREATE TABLE heap.typed (id int, {columns})")
    for row in range(4):
        pairs = [list(values.items())[row % len(values)] for _, _, values in TYPES]
        db.clickhouse(f"INSERT INTO typed VALUES ({row}, {', '.join(text for text, _ in pairs)})")
        marks = ", ".join(f"${at + 1}" for at in range(len(TYPES)))
        db.run(f"INSERT INTO heap.typed VALUES ({row}, {marks})", [text for _, text in pairs])
    db.import_table("clickhouse", "typed")
    db.tables["typed"] = ["clickhouse"]
    db.run("SET timezone = 'America/New_York'")
    return db


def test_types_and_values(typed):
    declared = typed.column(
        "SELECT format_type(atttypid, atttypmod) FROM pg_attribute"
        " WHERE attrelid = 'clickhouse.typed'::regclass AND attnum > 1 ORDER BY attnum"
    )
    assert declared == [local for _, local, _ in TYPES]
    assert len(typed.same("SELECT * FROM typed ORDER BY id").rows) == 4


@pytest.mark.parametrize("at", range(len(TYPES)), ids=[remote for remote, _, _ in TYPES])
def test_each_type_compares_groups_and_joins(typed, at):
    column, (_, local, values) = f"c{at}", TYPES[at]
    first = next(iter(values.values())).replace("'", "''")
    tests = ", ".join(f"{column} {operator} '{first}'::{local}" for operator in ("=", "<", ">="))
    for query in (
        f"SELECT id, {tests}, {column} IN ('{first}', NULL), {column} IS NULL FROM typed",
        f"SELECT {column}, count(*) FROM typed GROUP BY 1",
        f"SELECT a.id, b.{column} FROM typed a"
        f" LEFT JOIN typed b ON a.{column} = b.{column} AND b.id < 1",
    ):
        typed.same(query, plan="any", pushdowns=["on"])


TIMES = [
    at for at, (_, local, _) in enumerate(TYPES) if local in ("date", "timestamp with time zone")
]


@pytest.mark.parametrize("at", TIMES, ids=lambda at: TYPES[at][0])
def test_constants_beyond_a_types_range_or_precision(typed, at):
    constants = ["-infinity", "infinity", "0001-01-01", "1899-12-31", "1969-12-31", "2149-06-07"]
    constants += [
        "2106-02-07 06:28:15.5Z",
        "2024-01-01 00:00:00.000001Z",
        "2300-01-01",
        "9999-12-31",
    ]
    tests = [
        f"c{at} {operator} '{constant}'::{ty}"
        for constant in constants
        for operator in ("<", "<=", "=", "<>", ">", ">=")
        for ty in {TYPES[at][1], "timestamp with time zone"}
    ]
    typed.same(f"SELECT id, {', '.join(tests)} FROM typed", pushdowns=["on"])
    for constant in constants:
        typed.same(f"SELECT id FROM typed WHERE c{at} >= '{constant}'", pushdowns=["on"])


def test_maps_tuples_and_arrays_are_searched_in_clickhouse(db):
    make(
        db,
        "logs",
        "(id Int32, tags Map(LowCardinality(String), String), at Tuple(host String, port UInt16),"
        " names Array(String), levels Array(Enum8('x' = 5)) DEFAULT arrayFilter(n -> n ="
        " 'x', names),"
        " flags Map(String, Enum8('v' = 5)) DEFAULT mapFilter((k, v) -> v = 'v', tags))"
        " ENGINE MergeTree ORDER BY id",
    )
    db.clickhouse(
        "INSERT INTO logs (id, tags, at, names) VALUES (1, {'k': 'v', 'k': 'w'}, ('a', 80), ['x']),"
        " (2, {'k': ''}, ('b', 1), []), (3, {}, ('a', 2), ['y'])"
    )
    db.run("CREATE TABLE heap.logs AS TABLE clickhouse.logs")
    for query in (
        "SELECT tags ->> 'k', at ->> 'port', count(*) FROM logs GROUP BY 1, 2",
        "SELECT flags ->> 'k', levels[1], count(*) FROM logs GROUP BY 1, 2",
        "SELECT count(*) FROM logs WHERE tags ? 'k' AND at ->> 'host' = 'a'",
        "SELECT count(*) FROM logs WHERE 'x' = ANY (names) OR names && '{y,z}' OR names[1] IS NULL",
    ):
        db.same(query)
        assert "count()" in db.plan_on("clickhouse", query)


def test_columns_without_values_are_left_out(db):
    make(
        db,
        "states",
        "(id Int32, state AggregateFunction(uniq, String), input String EPHEMERAL,"
        " twice Int64 ALIAS id * 2, next Int64 MATERIALIZED id + 1, n Nested(a Int8, b String))"
        " ENGINE MergeTree ORDER BY id",
    )
    db.clickhouse("INSERT INTO states (id, n.a, n.b) VALUES (4, [1], ['x'])")
    assert db.rows("TABLE clickhouse.states") == [(4, 8, 5, [1], ["x"])]
    assert any("state" in notice for notice in db.notices)


def test_names_cannot_capture_each_other(db):
    """Columns named like the statement's aliases, like constants, and with quotes."""
    make(
        db,
        "odd",
        r"(t1 Tuple(a Int32), a Int32, r1 Int32, c2 Int32, `true` Int32, `x\`'\\?{a:b}` Int32)"
        " ENGINE MergeTree ORDER BY a",
        "((1), 2, 3, 4, 5, 6), ((7), 8, 9, 10, 11, 12)",
    )
    assert db.rows("SELECT * FROM clickhouse.odd WHERE r1 = 3") == [({"a": 1}, 2, 3, 4, 5, 6)]
    assert db.rows("SELECT a + 1, sum(c2) FROM clickhouse.odd WHERE r1 < 4 GROUP BY 1") == [(3, 4)]


@pytest.mark.parametrize("bad", [r"'canary\xff'", r"'canary\0'"])
@pytest.mark.parametrize("pushdown", ["on", "off"])
def test_bad_text_is_an_error_only_where_it_is_returned(db, bad, pushdown):
    make(
        db,
        "texts",
        "(id Int32, s String, a Array(String)) ENGINE MergeTree ORDER BY id",
        f"(1, 'fine', ['é']), (2, {bad}, [{bad}])",
    )
    db.run(f"SET weir.pushdown = {pushdown}")
    assert db.rows("SELECT s, a FROM clickhouse.texts WHERE gcd(id, 2) = 1") == [("fine", ["é"])]
    for column in ("s", "a"):
        error = db.error(f"SELECT {column} FROM clickhouse.texts")
        assert error.sqlstate == "22021"
        assert "canary" not in str(error)


def test_superseded_rows_do_not_show(db):
    make(db, "latest", "(k Int32, v Int32) ENGINE ReplacingMergeTree ORDER BY k")
    make(db, "net", "(k Int32, v Int32, sign Int8) ENGINE CollapsingMergeTree(sign) ORDER BY k")
    make(db, "merged", "AS latest ENGINE Merge(currentDatabase(), '^latest$')")
    make(db, "buffered", "AS latest ENGINE Buffer(currentDatabase(), latest, 1, 9, 9, 9, 9, 9, 9)")
    db.clickhouse("CREATE TABLE feed (k Int32, v Int32) ENGINE Null")
    db.clickhouse("CREATE MATERIALIZED VIEW forwarded TO latest AS SELECT * FROM feed")
    db.clickhouse(
        "CREATE MATERIALIZED VIEW kept ENGINE ReplacingMergeTree ORDER BY k AS SELECT * FROM feed"
    )
    db.clickhouse("CREATE VIEW doubled AS SELECT k, toInt32(v * 2) AS w FROM latest FINAL")
    for name in ("forwarded", "kept", "doubled"):
        db.import_table("clickhouse", name)
    for name in ("latest", "net"):
        db.clickhouse(f"SYSTEM STOP MERGES {name}")
    db.clickhouse("INSERT INTO feed VALUES (1, 10), (2, 20)")
    db.clickhouse("INSERT INTO feed VALUES (1, 11)")
    db.clickhouse("INSERT INTO net VALUES (1, 10, 1), (2, 20, 1)")
    db.clickhouse("INSERT INTO net VALUES (1, 10, -1), (1, 11, 1)")

    for name in ("latest", "net", "merged", "buffered", "forwarded", "kept"):
        assert db.rows(f"SELECT k, v FROM clickhouse.{name} ORDER BY k") == [(1, 11), (2, 20)]
        assert db.value(f"SELECT count(*) FROM clickhouse.{name} WHERE v = 10") == 0
    assert db.value("SELECT sum(w) FROM clickhouse.doubled") == 62
    db.run("ALTER FOREIGN TABLE clickhouse.latest OPTIONS (ADD final 'false')")
    db.run("SELECT weir.approve('clickhouse.latest')")
    assert db.value("SELECT count(*) FROM clickhouse.latest") == 3


def test_import_lists_views_but_not_their_storage(db):
    db.clickhouse("CREATE TABLE `Ünï code` (k Int32 COMMENT 'a key') ENGINE Log COMMENT 'it''s'")
    db.clickhouse("CREATE MATERIALIZED VIEW kept ENGINE Log AS SELECT * FROM `Ünï code`")
    db.run(f"IMPORT FOREIGN SCHEMA {db.name} FROM SERVER events INTO clickhouse")
    assert db.rows(
        "SELECT relname::text, obj_description(oid) FROM pg_class"
        " WHERE relnamespace = 'clickhouse'::regnamespace ORDER BY 1"
    ) == [("kept", None), ("Ünï code", "it's")]
    assert db.error("IMPORT FOREIGN SCHEMA absent FROM SERVER events INTO heap").sqlstate == "HV00Q"


def test_drift_breaks_only_queries_that_use_the_column(db):
    make(db, "t", "(a Int32, b Int32, c Int32) ENGINE MergeTree ORDER BY a", "(1, 2, 3)")
    db.clickhouse(
        "ALTER TABLE t ADD COLUMN new String FIRST, DROP COLUMN b, MODIFY COLUMN c String"
    )
    assert db.rows("SELECT a FROM clickhouse.t") == [(1,)]
    for column in ("b", "c"):
        assert f'"{column}"' in str(db.error(f"SELECT {column} FROM clickhouse.t"))
    db.clickhouse("CREATE OR REPLACE TABLE t (a Int32) ENGINE MergeTree ORDER BY a")
    assert db.error("SELECT a FROM clickhouse.t").sqlstate == "42501"
