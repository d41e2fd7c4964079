"""What ClickHouse computes: the answer is the heap's, and the work did go there."""

import random
import re

import pytest

from rig import clickhouse
from rig.database import Database

ENGINE_WORK = re.compile(r"^\W*(Hash Join|Loop Join|Aggregate|Sort|Window|Filter|Union)\b", re.M)


def remote_sql(db, query):
    return re.findall(r"Remote SQL: (.*)", db.plan_on("clickhouse", query))


def agrees(db, query, **options):
    return db.same(query, sources=["clickhouse"], pushdowns=["on"], **options)


def pushed(db, query, **options):
    """The query is one statement, with at most a last projection left to the engine."""
    answer = agrees(db, query, **options)
    plan = db.plan_on("clickhouse", query)
    assert plan.count("Remote SQL:") == 1, plan
    assert not ENGINE_WORK.search(plan), plan
    return answer


WHOLE = """
SELECT c.id, o.id FROM customers c JOIN orders o ON o.customer_id = c.id AND o.amount > c.balance;
SELECT c.id, o.id, o.status, o.placed, 7 FROM customers c LEFT JOIN orders o ON o.customer_id =
  c.id;
SELECT c.id, o.id FROM orders o LEFT JOIN customers c ON o.customer_id = c.id AND c.tier <
  o.quantity;
SELECT c.id, o.id FROM customers c LEFT JOIN orders o ON o.customer_id = c.id AND c.active;
SELECT c.id, o.id FROM customers c LEFT JOIN orders o ON o.quantity < c.tier;
SELECT c.id, o.one FROM customers c LEFT JOIN (SELECT id, 1 AS one FROM orders WHERE id < 9) o
  USING (id);
SELECT c.id, o.id FROM customers c FULL JOIN orders o ON o.customer_id = c.id AND o.quantity >
  c.tier;
SELECT c.id, n.id, n.status FROM customers c FULL JOIN nothing n USING (id);
SELECT a.id, b.id FROM customers a, customers b WHERE a.tier < b.tier AND a.id < 9;
SELECT a.id, b.id FROM edges a JOIN edges b ON a.f8 = b.f4;
SELECT a.id, b.id FROM edges a JOIN edges b ON a.n = b.wide;
SELECT a.id, b.id FROM edges a JOIN edges b ON a.u = b.u AND a.i4 = b.i8;
SELECT id FROM orders WHERE customer_id IN (SELECT id FROM customers WHERE active);
SELECT id FROM customers c WHERE EXISTS (SELECT FROM orders WHERE customer_id = c.id AND quantity
  = 9);
SELECT id FROM customers c WHERE EXISTS (SELECT FROM orders WHERE customer_id = c.id AND amount >
  balance);
SELECT id FROM orders o WHERE EXISTS (SELECT FROM customers c WHERE customer_id = c.id AND amount
  > balance);
SELECT id FROM customers c WHERE NOT EXISTS (SELECT FROM orders WHERE customer_id =
  c.referrer_id);
SELECT id FROM customers c WHERE NOT EXISTS (SELECT FROM orders WHERE customer_id = c.id AND
  amount > balance);
SELECT id FROM orders o WHERE NOT EXISTS (SELECT FROM customers c WHERE customer_id = c.id AND
  amount > balance);
SELECT id FROM customers c WHERE tier = 1 OR EXISTS (SELECT FROM orders WHERE customer_id =
  c.referrer_id);
SELECT id FROM orders o WHERE amount < (SELECT 0.5 * avg(amount) FROM orders WHERE customer_id =
  o.customer_id);
SELECT id FROM customers WHERE balance > (SELECT avg(balance) FROM customers);
SELECT count(*), count(id), sum(id), sum(amount), sum(weight), min(due), max(placed) FROM nothing;
SELECT count(DISTINCT status), bool_and(id > 0), bit_or(id), var_samp(weight) FROM nothing;
SELECT 1 FROM nothing HAVING count(*) = 0;
SELECT c.id, s.* FROM customers c, (SELECT 7 AS seven, max(id) FROM orders) s;
SELECT 7 FROM orders HAVING max(id) > 0;
SELECT count(*) FROM edges WHERE s ILIKE '%i%' OR s ~* '^t.o.l';
SELECT customer_id, count(*) FROM orders WHERE status ILIKE 'paid%' GROUP BY 1;
SELECT status, count(*) FROM nothing GROUP BY status;
SELECT 1, 'a', count(*) FROM orders GROUP BY 1, 2;
SELECT b, min(f8), max(f8), min(f4), max(f4), min(tz), max(d), max(s COLLATE "C") FROM edges GROUP
  BY b;
SELECT b, sum(i4), sum(i8), sum(n), sum(wide), bit_and(i8), bit_xor(i4), bool_or(b) FROM edges
  GROUP BY b;
SELECT count(DISTINCT f8), count(DISTINCT s), count(DISTINCT u), sum(DISTINCT n) FROM edges;
SELECT count(*) FROM edges GROUP BY f8;
SELECT tier, count(*) FILTER (WHERE active), sum(id) FILTER (WHERE id > 39) FROM customers GROUP
  BY 1;
SELECT status, stddev_samp(weight), var_pop(weight), avg(weight), avg(amount) FROM orders GROUP BY
  1;
SELECT customer_id, sum(CASE WHEN status = 'paid' THEN amount ELSE 0 END) FROM orders GROUP BY 1;
SELECT customer_id, max(CASE WHEN quantity > 6 THEN amount ELSE -20 END) FROM orders GROUP BY 1;
SELECT sum(price * (1 - amount) * (1 + amount)) FROM items JOIN orders ON orders.id = order_id;
SELECT customer_id, avg(amount) FROM orders GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5;
SELECT customer_id FROM orders GROUP BY 1 HAVING sum(amount) / sum(quantity + 1) > 50;
SELECT id FROM edges ORDER BY f8, id;
SELECT id FROM edges ORDER BY f8 NULLS FIRST, f4 DESC NULLS LAST, id LIMIT 100;
SELECT id FROM edges ORDER BY u DESC, s COLLATE "C", tz, id LIMIT 20 OFFSET 3;
SELECT id FROM (SELECT * FROM orders ORDER BY id DESC LIMIT 30) o WHERE quantity > 4;
SELECT amount FROM orders UNION ALL SELECT price FROM items UNION ALL SELECT count(*) FROM
  nothing;
SELECT status FROM orders UNION SELECT product FROM items;
SELECT id, rank() OVER w, dense_rank() OVER w, sum(amount) OVER w FROM orders WINDOW w AS
  (PARTITION BY status ORDER BY quantity);
SELECT id, lag(amount) OVER w, lead(due, 2) OVER w, row_number() OVER w FROM orders WINDOW w AS
  (ORDER BY id);
SELECT id, max(weight) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING) FROM orders;
SELECT date_trunc('day', placed), count(*) FROM orders GROUP BY 1;
SELECT floor(extract(epoch FROM placed) / 86400) * 86400, count(*) FROM orders GROUP BY 1;
SELECT date_trunc('hour', placed) + interval '5 minutes' * floor(extract(minute FROM placed) / 5),
  count(*) FROM orders GROUP BY 1;
SELECT id FROM orders WHERE quantity <> 0 AND 100 / quantity > 20;
SELECT sum(CASE WHEN quantity > 0 THEN 100 / quantity END), sum(1 / quantity) FILTER (WHERE
  quantity > 0) FROM orders;
SELECT id FROM orders WHERE quantity = 0 OR 100 / quantity > 20;
SELECT sum(100 / quantity) FROM orders JOIN customers c ON c.id = customer_id AND c.id < 0;
"""


@pytest.mark.parametrize("query", [" ".join(query.split()) for query in WHOLE.split(";")[:-1]])
def test_whole_query(sample, query):
    joins_by_keys_alone = clickhouse.RELEASE == "24.8"
    if joins_by_keys_alone and re.search(
        r"(LEFT|FULL) JOIN .*(<|>|AND) [co]\.|amount > balance", query
    ):
        assert agrees(sample, query).sqlstate is None
    else:
        assert pushed(sample, query).sqlstate is None


FAILING = {
    "SELECT 1 / quantity FROM orders": "22012",
    "SELECT count(*) FROM orders WHERE 1 % quantity = 5": "22012",
    "SELECT id FROM orders ORDER BY 1 / quantity DESC LIMIT 1": "22012",
    "SELECT count(*) FROM orders GROUP BY 1 / quantity LIMIT 1": "22012",
    "SELECT id FROM customers JOIN orders USING (id) WHERE weight / quantity < tier": "22012",
    "SELECT max(amount / quantity) FROM orders": "22012",
    "SELECT max(i4 + 1) FROM edges": "22003",
    "SELECT max(i8 * 2) FROM edges": "22003",
    "SELECT max(i8 / -1) FROM edges": "22003",
    "SELECT max(abs(i4)) FROM edges": "22003",
    "SELECT max(f8::int) FROM edges": "22003",
    "SELECT max(f8 * 2) FROM edges": "22003",
    "SELECT sum(f8) FROM edges WHERE f8 BETWEEN 1 AND 1.7976931348623157e308": "22003",
    "SELECT max(n::numeric(5, 1)) FROM edges": "22003",
    "SELECT max(sqrt(weight)) FROM orders": "2201F",
}


@pytest.mark.parametrize("query", FAILING)
def test_errors_are_postgres_own(sample, query):
    expected = pushed(sample, query)
    assert expected.sqlstate == FAILING[query]
    with sample.trial({"search_path": "clickhouse"}):
        assert sample.answer(query).message.splitlines()[0] == expected.message.splitlines()[0]


def test_a_sum_of_negative_zeros(db):
    db.table(
        "t", "k int, x float8", [(1, -0.0), (1, -0.0), (2, -0.0), (2, 0.0)], sources=["clickhouse"]
    )
    assert sorted(pushed(db, "SELECT k, sum(x) FROM t GROUP BY k").rows) == [
        ("1", "-0"),
        ("2", "0"),
    ]
    assert db.value("SELECT sum(x)::text FROM clickhouse.t WHERE k = 1") == "-0"


def test_buckets_of_a_rounded_quotient(db):
    """Far from 1970 a quotient has so few places that Postgres rounds it up before `floor`."""
    rows = [
        (f"{year}-12-31 23:59:59.99999{last}Z",)
        for year in (1, 1969, 2024, 9000)
        for last in (0, 8, 9)
    ]
    db.table("t", "at timestamptz", rows, sources=["clickhouse"])
    for seconds in (60, 300, 1800, 86400):
        pushed(db, f"SELECT floor(extract(epoch FROM at) / {seconds}), count(*) FROM t GROUP BY 1")


def test_decimals_that_outgrow_64_bits(db):
    rows = [(1, "9999999999999.99", "-9999999999999.99"), (1, "0.01", "2"), (2, "3", "4")]
    db.table("t", "k int, a numeric(15,2), b numeric(15,2)", rows, sources=["clickhouse"])
    for total in ("a * b", "a * b * (1 - b)", "a * 1000000", "a + 0.0000001", "round(a * b, 1)"):
        pushed(db, f"SELECT k, sum({total}) FROM t GROUP BY k")


@pytest.fixture(scope="module")
def clocks():
    """Instants around changes of some zones' clocks, in a narrow and a wide type."""
    changes = ["2024-03-10 07:00", "2024-11-03 06:00", "2024-04-06 15:00", "2024-10-05 15:30"]
    changes += ["2018-11-04 03:00", "2018-02-18 02:00", "2011-12-30 10:00", "1985-12-31 18:30"]
    with Database() as db:
        db.clickhouse(
            "CREATE TABLE clocks (id Int32, narrow DateTime('Asia/Tokyo'), wide"
            " DateTime64(6), day Date)"
            " ENGINE MergeTree ORDER BY narrow"
        )
        db.clickhouse(
            "INSERT INTO clocks SELECT rowNumberInAllBlocks(), toDateTime(at || ':00',"
            " 'UTC') + step AS t,"
            " addYears(toDateTime64(t, 6, 'UTC'), [0, 0, -160, 800, -1900][number % 5 +"
            " 1]) + 0.25, t"
            f" FROM numbers(41) ARRAY JOIN {changes} AS at ARRAY JOIN [number * 1800 -"
            " 36000 - number % 2] AS step"
        )
        db.import_table("clickhouse", "clocks")
        db.run("CREATE TABLE heap.clocks AS TABLE clickhouse.clocks")
        yield db


ZONES = ["UTC", "America/New_York", "Australia/Lord_Howe", "America/Sao_Paulo", "Pacific/Apia"]
UNITS = ["second", "minute", "hour", "day", "week", "month", "quarter", "year"]
FIELDS = [
    "epoch",
    "year",
    "isoyear",
    "quarter",
    "month",
    "week",
    "day",
    "dow",
    "isodow",
    "doy",
    "hour",
    "minute",
    "second",
]


@pytest.mark.parametrize("zone", [*ZONES, "Asia/Kathmandu"])
@pytest.mark.parametrize("column", ["narrow", "wide"])
def test_time_zones(clocks, zone, column):
    clocks.run(f"SET timezone = '{zone}'")
    for values in (
        [f"date_trunc('{unit}', {column})" for unit in UNITS],
        [f"extract({field} FROM {column})" for field in FIELDS],
        [f"{column} + interval '1 day 1 hour'", f"{column}::date", f"{column}::time"],
        [
            f"date_bin('7 minutes', {column}, '2001-01-01')",
            "day::timestamptz",
            "day + interval '1 month'",
        ],
    ):
        pushed(
            clocks,
            f"SELECT id, {', '.join(f'min({value})' for value in values)} FROM clocks GROUP BY id",
        )


STORED = {
    "integer": ["Int8", "UInt8", "UInt16", "Nullable(Int32)", "UInt32", "Int64"],
    "numeric": ["UInt64", "Decimal(9, 2)", "Nullable(Decimal(18, 6))", "Decimal(30, 4)"],
}


def random_number(chance, depth):
    """Arithmetic in which a divisor may be zero and a result too large."""
    if depth == 0:
        columns = [f"{kind}{at}" for kind, types in STORED.items() for at in range(len(types))]
        return chance.choice([*columns, *columns, "0", "(-1)", "3", "0.50", "1000000007", "1e-7"])
    a, b, c = (random_number(chance, chance.randrange(depth)) for _ in range(3))
    return chance.choice(
        [
            *(f"({a} {operator} {b})" for operator in "+-*/%"),
            *(f"{function}({a})" for function in ("abs", "-", "floor", "ceil")),
            f"round({a}::numeric, {chance.randrange(4)})",
            f"floor({a} / {chance.choice(['60', '0.25', '7.0'])})",
            f"coalesce(nullif({a}, {b}), {c})",
            f"CASE WHEN {a} {chance.choice(['<', '=', '>='])} {b} THEN {c} ELSE {a} END",
            f"CASE WHEN {a} IN (0, 3, 0.5, 255) THEN {b} END",
            f"{a}::{chance.choice(['int2', 'int8', 'numeric(12, 3)'])}",
        ]
    )


def test_random_arithmetic_on_every_numeric_type(db):
    chance = random.Random(5)
    columns = {f"{kind}{at}": ty for kind, types in STORED.items() for at, ty in enumerate(types)}
    definition = ", ".join(f"{name} {ty}" for name, ty in columns.items())
    db.clickhouse(f"CREATE TABLE t (id Int32, {definition}) ENGINE MergeTree ORDER BY id")
    # Row 0 to 19 are small, and the rest cover each type's whole range.
    small = ", ".join(
        f"cityHash64(number, {at}) % 9 / {1 + 3 * ('Dec' in ty)}"
        for at, ty in enumerate(columns.values())
    )
    db.clickhouse(f"INSERT INTO t SELECT number, {small} FROM numbers(20)")
    db.clickhouse(
        "INSERT INTO t SELECT 20 + rowNumberInAllBlocks(), * FROM"
        f" generateRandom('{definition}', 5) LIMIT 20"
    )
    db.import_table("clickhouse", "t")
    db.run("CREATE TABLE heap.t AS TABLE clickhouse.t")
    computed = 0
    for _ in range(120):
        value = random_number(chance, 3)
        rows = chance.choice(["id < 20", "id >= 20", f"id = {chance.randrange(40)}"])
        query = f"SELECT id, min({value}) FROM t WHERE {rows} GROUP BY id"
        expected = db.heap_answer(query)
        with db.trial({"search_path": "clickhouse"}):
            actual = db.answer(query)
        # Two rows may fail differently, and either error is right.
        assert (actual.sqlstate or "")[:2] == (expected.sqlstate or "")[:2], (query, actual)
        if not expected.sqlstate:
            assert sorted(actual.rows) == sorted(expected.rows), query
            computed += "GROUP BY" in remote_sql(db, query)[0]
    assert computed > 50


@pytest.mark.parametrize(
    ("key", "values", "conditions"),
    [
        ("UInt64", "number", ["k = 5", "k IN (5, 7)", "k BETWEEN 3 AND 9.5"]),
        ("UInt32", "number", ["k < 9", "k = ANY ('{1,-1}'::int[])"]),
        ("Decimal(9, 2)", "number", ["k < 8.1", "k IN (1, 2.5)"]),
        ("String", "toString(number)", ["k = '5'", "k LIKE '123%'", "k IN ('1', '2')"]),
        ("UUID", "reinterpretAsUUID(number)", ["k = '00000000-0000-0005-0000-000000000000'"]),
        ("Date", "number", ["k < '1970-01-09'", "k < timestamp '1970-01-09 12:00'"]),
        (
            "DateTime",
            "number",
            ["k < '1970-01-01 00:00:09.5Z'", "k IN ('epoch', '1970-01-01 00:00:03Z')"],
        ),
        ("DateTime64(9)", "number", ["k <= '1970-01-01 00:00:09Z'", "k = 'epoch'"]),
    ],
)
def test_filters_use_the_primary_key(db, key, values, conditions):
    db.clickhouse(
        f"CREATE TABLE t (k {key}) ENGINE MergeTree ORDER BY k SETTINGS index_granularity = 100"
    )
    db.clickhouse(f"INSERT INTO t SELECT {values} FROM numbers(10000)")
    db.import_table("clickhouse", "t")
    for condition in conditions:
        (sql,) = remote_sql(db, f"SELECT k FROM t WHERE {condition}")
        assert db.clickhouse(f"{sql} SETTINGS max_rows_to_read = 500"), sql


def test_a_small_sides_keys_reach_clickhouse(db):
    db.table("big", "SELECT n AS id FROM generate_series(1, 50000) n", sources=["clickhouse"])
    for step, test in ((20000, " IN _values_1"), (2, ">=")):
        db.run(f"CREATE TABLE heap.few{step} AS SELECT generate_series(7, 30000, {step}) AS id")
        db.run(f"ANALYZE heap.few{step}")
        query = f"SELECT sum(id) FROM clickhouse.big JOIN heap.few{step} USING (id)"
        agrees(db, query)
        assert test in db.plan(query, "ANALYZE")


def test_long_lists_and_deep_expressions(sample):
    numbers = ", ".join(map(str, range(7, 70007, 7)))
    pushed(sample, f"SELECT count(*) FROM orders WHERE id IN ({numbers})")
    words = ", ".join(f"'paid{'x' * (n % 9)}{n or ''}'" for n in range(7000))
    lists = " AND ".join(f"status NOT IN ({words}, '{last}')" for last in "abc")
    agrees(sample, f"SELECT count(*) FROM orders WHERE {lists}")
    for step in (
        "({} + weight)",
        "abs({} * quantity)",
        "date_part('day', placed + interval '1 day' * {})",
    ):
        value = "quantity"
        for _ in range(30):
            value = step.format(value)
        agrees(sample, f"SELECT max({value}) FROM orders WHERE quantity < 2", plan="any")


@pytest.mark.parametrize("width", [1, 500], ids=["narrow policy column", "wide policy column"])
def test_a_hidden_row_raises_nothing(db, width):
    mine, theirs = "a" * width, "b" * width
    rows = [(n, mine if n % 2 else theirs, n % 2, 1 if n % 2 else 2**31 - 1) for n in range(200)]
    db.table("t", "id int, tenant text, d int, big int", rows, sources=["clickhouse"])
    reader = db.role("reader")
    db.run(
        f"GRANT SELECT ON clickhouse.t TO {reader};"
        "SELECT weir.classify('clickhouse.t', 'tenant', 'tenant');"
        f"SELECT weir.grant_rows('{reader}', 'tenant', '{mine}');"
        f"SET search_path = clickhouse; SET ROLE {reader}"
    )
    for query, expected in {
        "SELECT count(*) FROM t WHERE 1 / d = 1 AND big + 1 = 2": 100,
        "SELECT count(*) FROM t GROUP BY 1 / d": 100,
        "SELECT max(1 / d) FROM t GROUP BY d HAVING 1 / d = 1": 1,
        "SELECT sum(big * big) FROM t": 100,
        "SELECT id FROM t ORDER BY 1 / d, id LIMIT 1": 1,
        "SELECT count(*) FROM t a JOIN t b USING (id) WHERE a.id / b.d >= 0": 100,
        "SELECT count(tenant) FROM (SELECT 'x' AS tenant FROM t WHERE 1.5 / d > 1) s": 100,
    }.items():
        assert db.value(query) == expected
        assert not ENGINE_WORK.search(db.plan(query)), db.plan(query)


def test_the_scan_for_personal_data_samples_the_whole_table(db):
    db.clickhouse("CREATE TABLE t (id UInt32, x String) ENGINE MergeTree ORDER BY id")
    db.clickhouse(
        "INSERT INTO t SELECT number, if(number < 100000, '', concat('user',"
        " toString(number), '@example.com'))"
        " FROM numbers(200000)"
    )
    db.import_table("clickhouse", "t", approve=False)
    db.run("SELECT weir.scan('clickhouse.t')")
    assert db.value("SELECT class FROM weir.classification WHERE column_name = 'x'") == "email"
