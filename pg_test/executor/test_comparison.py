"""The SQL cases and generated queries, with all that can go to the executor sent there.

The executor is a cluster of two nodes, where the release has a server.
WEIR_EXECUTOR_QUERIES=600 runs every case and that many generated queries, and `-s` shows counts.
"""

import os
from contextlib import nullcontext

import pytest

from executor.remote import executor, needs_executor
from generator import compare
from generator.choices import Choices
from generator.queries import Builder
from rig import cases, clickhouse, cluster
from rig.home import CHECKOUT

LONG_RUN = int(os.environ.get("WEIR_EXECUTOR_QUERIES", 0))
CASES = [c for file in sorted(CHECKOUT.glob("pg_test/cases/*.sql")) for c in cases.read(file)]

pytestmark = [needs_executor, *([pytest.mark.timeout(3600)] if LONG_RUN else [])]


@pytest.fixture(scope="module")
def ready():
    two_nodes = cluster.two_nodes() if clickhouse.IS_SERVER else nullcontext()
    with two_nodes as nodes, compare.comparer() as comparer:
        plain, governed = comparer.databases
        with executor(plain, nodes=nodes) as first, executor(governed, nodes=nodes) as second:
            yield comparer, (first, second)


def test_cases(ready):
    comparer, (remote, _) = ready
    db = comparer.databases[0]
    chosen = [
        case
        for case in CASES[:: 1 if LONG_RUN else 20]
        if "iceberg" in db.sources_of("\n".join([*case.setup, case.query]))
        and case.values("sources", "iceberg") != ["clickhouse"]
    ]
    sent, failures = 0, []
    for case in chosen:
        compared = case.values("compare", "iceberg")
        try:
            db.same(
                case.query,
                sources=["iceberg"],
                plan="any",
                ordered=False if "unordered" in compared else None,
                exact="exact" in compared,
                setup=case.setup,
                pushdowns=["on"],
            )
        except AssertionError as failure:
            failures.append(f"{case.name}: {failure}")
        sent += bool(remote.statements())
    print(f"{len(chosen)} cases, {sent} of them with work in ClickHouse")
    assert not failures, "\n\n".join(failures)
    assert sent > len(chosen) / 2


def test_a_subquery_and_join_keys_find_their_rows_on_every_node(ready):
    comparer, (remote, _) = ready
    db = comparer.databases[0]
    for query in (
        "SELECT count(*) FROM orders WHERE customer_id IN (SELECT id FROM customers WHERE active)",
        "SELECT count(*) FROM orders o WHERE quantity = 1"
        " OR EXISTS (SELECT FROM customers c WHERE c.id = o.customer_id AND active)",
        "SELECT o.id FROM orders o JOIN heap.customers c ON c.id = o.customer_id"
        " WHERE c.tier = 1 AND o.quantity > 1",
    ):
        db.same(query, sources=["iceberg"], plan="any", pushdowns=["on"])
        assert remote.statements(), query


@pytest.mark.parametrize(
    "key",
    [
        "placed::date",
        "date_trunc('week', placed)",
        "date_trunc('week', placed + interval '1 day')::date + interval '-1 day'",
    ],
)
def test_a_time_zone_reaches_every_node_in_good_time(ready, key):
    query = f"SELECT {key}, count(*) FROM orders GROUP BY 1"
    ready[0].databases[0].same(query, sources=["iceberg"], plan="any", pushdowns=["on"])


@pytest.mark.parametrize("policies", [0, 1], ids=["plain", "governed"])
def test_generated_queries(ready, policies):
    comparer, remotes = ready
    db, sent, reports = comparer.databases[policies], 0, []
    db.run("SET weir.pushdown = on")

    def is_quick(seed):
        """A subquery that Postgres runs for each row would ask ClickHouse each time."""
        plan = db.answer(f"EXPLAIN {Builder(Choices(seed)).statement()}")
        return "SubPlan" not in str(plan.rows)

    db.run("ALTER SERVER lake OPTIONS (DROP executor_min_rows)")
    seeds = list(filter(is_quick, range(policies, LONG_RUN or 40, 2)))
    db.run("ALTER SERVER lake OPTIONS (executor_min_rows '0')")
    for seed in seeds:
        reports += filter(None, [comparer.check(seed)])
        sent += bool(remotes[policies].statements())
    print(f"{len(seeds)} queries, {sent} of them with work in the executor")
    assert not reports, "\n\n".join(reports)
    assert sent > len(seeds) / 4
