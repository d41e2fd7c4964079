"""A huge query gives the heap's answer or a clear refusal. It never crashes or hangs."""

import pytest

from rig.answer import difference

TOO_COMPLEX = "54001"


def nested(template, depth, core):
    for _ in range(depth):
        core = template.format(core)
    return core


def joins(condition):
    links = (f"JOIN customers t{n} ON {condition.format(n=n, last=n - 1)}" for n in range(1, 50))
    return f"SELECT count(*), sum(t49.balance) FROM customers t0 {' '.join(links)}"


def listed(template, count=10_000):
    return ", ".join(template.format(n * 7) for n in range(count))


QUERIES = {
    "in integers": f"SELECT id FROM orders WHERE id IN ({listed('{}')})",
    "not in integers": f"SELECT id FROM orders WHERE customer_id NOT IN ({listed('{}')})",
    "in numerics": f"SELECT id FROM orders WHERE amount IN ({listed('{}e-2')})",
    "in long texts": "SELECT id FROM orders WHERE status IN ('paid', "
    + listed("'a rather long status, number {}'")
    + ")",
    "values": f"SELECT id FROM orders JOIN (VALUES {listed('({})')}) v (id) USING (id)",
    "chain of joins": joins("t{n}.id = t{last}.id"),
    "star of joins": joins("t{n}.id = t0.referrer_id"),
    "outer joins": joins("t{n}.id = t{last}.referrer_id").replace("JOIN", "LEFT JOIN"),
    "deep sum": f"SELECT {nested('({} + id)', 1000, 'quantity')} FROM orders",
    "deep calls": f"SELECT id FROM orders WHERE {nested('abs({})', 1000, 'quantity')} > 4",
    "deep case": f"SELECT {nested('CASE WHEN id > 0 THEN {} END', 1000, 'id')} FROM orders",
    "deep logic": "SELECT id FROM orders WHERE "
    + nested("(id > 5 AND (quantity = 1 OR {}))", 500, "id < 99"),
    "long or": "SELECT id FROM orders WHERE "
    + " OR ".join(f"(id = {n} AND quantity = {n % 9})" for n in range(1000)),
    "deep subqueries": nested("SELECT id + 1 AS id FROM ({} OFFSET 0) s", 200, "TABLE orders"),
    # Substituting each level's expression into the next would double its size every time.
    "doubling columns": nested(
        "SELECT (id + id) % 1000 AS id FROM ({} OFFSET 0) s", 40, "TABLE orders"
    ),
    "doubling ctes": "WITH w0 AS (SELECT id FROM customers), "
    + ", ".join(f"w{n + 1} AS (SELECT id FROM w{n} JOIN w{n} b USING (id))" for n in range(30))
    + " TABLE w30",
    "long union": " UNION ALL ".join(
        f"SELECT id FROM customers WHERE tier = {n}" for n in range(100)
    ),
    "wide select": f"SELECT {listed('id + {}', 1600)} FROM customers",
}


@pytest.mark.parametrize("name", QUERIES)
def test_huge_query(sample, source, name):
    expected = sample.heap_answer(QUERIES[name])
    assert expected.rows
    with sample.trial({"search_path": source, "statement_timeout": "30s"}):
        actual = sample.answer(QUERIES[name])
    if actual.sqlstate != TOO_COMPLEX:
        assert not difference(expected, actual, ordered=False)


def test_clickhouse_does_not_stop_to_compile_a_statement_that_it_has_seen_before(sample):
    with sample.trial({"search_path": "clickhouse", "statement_timeout": "30s"}):
        answers = [sample.answer(QUERIES["doubling columns"]) for _ in range(5)]
    expected = sample.heap_answer(QUERIES["doubling columns"])
    assert not any(difference(expected, answer, ordered=False) for answer in answers)
