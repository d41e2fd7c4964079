"""What only real servers have: shards, replicas, grants, a balancer and timeouts."""

import select
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from rig import cluster
from rig.daemon import wait_until
from rig.session import literal

SEND_TIMEOUT = 4


@pytest.fixture(scope="module")
def nodes():
    with cluster.two_nodes(http_send_timeout=SEND_TIMEOUT) as made:
        yield made


class Balancer(socketserver.ThreadingTCPServer):
    """Passes each connection to the node that was chosen when it came. No kill gets through."""

    daemon_threads = True

    def __init__(self, nodes):
        super().__init__(("127.0.0.1", 0), None)
        self.nodes, self.node = nodes, 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def finish_request(self, client, _):
        with socket.create_connection(
            ("127.0.0.1", urlsplit(self.nodes.urls[self.node]).port)
        ) as node:
            other = {client: node, node: client}
            while True:
                (ready, *_), _, _ = select.select(list(other), [], [])
                if not (data := ready.recv(1 << 16)) or b"KILL QUERY" in data:
                    return
                other[ready].sendall(data)


@pytest.fixture
def db(db, nodes):
    """Its server `events` is the first node. `{db}` is a database on both."""
    db.each = lambda sql: nodes.on_each(sql.replace("{db}", db.name))
    db.on = lambda node, sql, **more: nodes.on(node, sql.replace("{db}", db.name), **more)
    db.each("CREATE DATABASE {db}")
    point(db, nodes.urls[0])
    return db


@pytest.fixture
def balancer(db, nodes):
    with Balancer(nodes) as made:
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        point(db, made.url)
        yield made
        made.shutdown()


def point(db, url):
    db.run(f"ALTER SERVER events OPTIONS (SET url {literal(url)})")


def log_in_with_only_select(db, settings=""):
    db.each(f"CREATE USER {{db}} IDENTIFIED BY 'secret' {settings}")
    db.each("GRANT SELECT ON {db}.* TO {db}")
    db.run(
        "ALTER USER MAPPING FOR PUBLIC SERVER events"
        f" OPTIONS (SET user '{db.name}', SET password 'secret')"
    )


def shard(db, engine="MergeTree ORDER BY id", rows=10):
    """`spread` has the ids below twice `rows`, half of them on each node."""
    db.each(f"CREATE TABLE {{db}}.part (id Int32, k Int32) ENGINE {engine}")
    db.each("CREATE TABLE {db}.spread AS {db}.part ENGINE Distributed(pair, {db}, part)")
    for node in (0, 1):
        db.on(
            node,
            f"INSERT INTO {{db}}.part SELECT number, number % 3"
            f" FROM numbers({node * rows}, {rows})",
        )


@pytest.mark.parametrize("readonly", [0, 1])
@pytest.mark.parametrize("table", ["spread", "merged"])
def test_shards_answer_as_one_table(db, table, readonly):
    shard(db)
    db.each("CREATE TABLE {db}.merged AS {db}.part ENGINE Merge({db}, '^spread$')")
    log_in_with_only_select(db, f"SETTINGS readonly = {readonly}")
    db.import_table("clickhouse", table)
    db.run(f"CREATE TABLE heap.{table} AS SELECT id, id % 3 AS k FROM generate_series(0, 19) id")
    for query in (
        "SELECT count(*), sum(id), count(DISTINCT k) FROM {t}",
        "SELECT k, avg(id), max(id) FROM {t} GROUP BY 1 HAVING count(*) > 6",
        "SELECT DISTINCT 3 FROM {t}",
        "SELECT 3, true, k FROM {t} GROUP BY 1, 2, 3",
        "SELECT id FROM {t} ORDER BY id DESC LIMIT 3 OFFSET 9",
        "SELECT a.id, b.id FROM {t} a LEFT JOIN {t} b ON a.id = b.id + 10",
        "SELECT id FROM {t} WHERE id - 10 IN (SELECT id FROM {t} WHERE k = 1)",
        "SELECT id, rank() OVER (PARTITION BY k ORDER BY id) FROM {t}",
        "SELECT date_trunc('week', to_timestamp(id * 864000), 'Europe/Paris'), count(*)"
        " FROM {t} GROUP BY 1",
        "SELECT sum(100 / (id - 15)) FROM {t}",
        "SELECT a.k FROM {t} a JOIN heap.{t} b USING (id) WHERE b.id IN (4, 15)",
    ):
        db.same(query.format(t=table), sources=["clickhouse"], plan="any")


def test_a_merge_table_over_shards_that_replace_rows(db):
    shard(db, "ReplacingMergeTree ORDER BY id")
    db.each("SYSTEM STOP MERGES {db}.part")
    db.on(1, "INSERT INTO {db}.part VALUES (15, 100)")
    db.each("CREATE TABLE {db}.merged AS {db}.part ENGINE Merge(REGEXP('^{db}$'), 'spread|merged')")
    db.import_table("clickhouse", "merged")
    assert db.rows("SELECT count(*), max(k) FROM clickhouse.merged") == [(20, 100)]


@pytest.mark.parametrize("readonly", [1, 2])
def test_a_profile_cannot_give_a_row_for_each_shard(db, readonly):
    shard(db)
    db.import_table("clickhouse", "spread")
    log_in_with_only_select(
        db, f"SETTINGS distributed_group_by_no_merge = 1, readonly = {readonly}"
    )
    query = "SELECT count(*) FROM clickhouse.spread"
    if readonly == 1:
        assert "distributed_group_by_no_merge = 1" in str(db.error(query))
    else:
        assert db.rows(query) == [(20,)]


@pytest.mark.parametrize("engine", ["MergeTree ORDER BY id", "Log"])
@pytest.mark.parametrize("table", ["part", "spread", "seen", "merged"])
def test_the_scan_finds_emails_far_from_the_start(db, table, engine):
    db.each(f"CREATE TABLE {{db}}.part (id Int32, x String) ENGINE {engine}")
    db.each("CREATE TABLE {db}.spread AS {db}.part ENGINE Distributed(pair, {db}, part)")
    db.each("CREATE TABLE {db}.merged AS {db}.part ENGINE Merge({db}, '^part$')")
    db.each("CREATE VIEW {db}.seen AS SELECT * FROM {db}.part")
    db.each("INSERT INTO {db}.part SELECT number, 'none' FROM numbers(150000)")
    db.on(
        int(table == "spread"),
        "INSERT INTO {db}.part SELECT number, concat('user', toString(number), '@example.com')"
        " FROM numbers(150000, 150000)",
    )
    log_in_with_only_select(db, "SETTINGS readonly = 1")
    db.import_table("clickhouse", table, approve=False)
    db.run(f"SELECT weir.approve('clickhouse.{table}')")
    assert "user299999" not in str(db.value(f"SELECT x FROM clickhouse.{table} WHERE id = 299999"))


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "SETTINGS readonly = 2",
        "SETTINGS readonly = 1, cancel_http_readonly_queries_on_client_close = 1",
    ],
)
@pytest.mark.parametrize("is_balanced", [False, True])
def test_a_cancel_needs_no_grant_and_no_kill(db, request, settings, is_balanced):
    if is_balanced:
        request.getfixturevalue("balancer")
    db.each("CREATE TABLE {db}.gate (n UInt64) ENGINE MergeTree ORDER BY n")
    db.each(
        "CREATE VIEW {db}.endless AS SELECT sleepEachRow(0.1) AS n"
        " FROM numbers(assumeNotNull((SELECT sum(n) FROM {db}.gate))) SETTINGS max_block_size = 1"
    )
    db.import_table("clickhouse", "endless")
    db.on(0, "INSERT INTO {db}.gate VALUES (3000)")
    log_in_with_only_select(db, settings)

    def running():
        mine = "user = '{db}' AND query LIKE '%sum%endless%'"
        return int(db.on(0, f"SELECT count() FROM system.processes WHERE {mine}"))

    victim = db.session()
    with ThreadPoolExecutor() as pool:
        error = pool.submit(victim.error, "SELECT sum(n) FROM clickhouse.endless")
        wait_until(lambda: error.done() or running(), "the query to start")
        db.run(f"SELECT pg_cancel_backend({victim.pid})")
        assert error.result().sqlstate == "57014"
    wait_until(lambda: not running(), "the query to stop")


@pytest.mark.parametrize("table", ["part", "spread"])
def test_tables_made_node_by_node_stay_open_behind_a_balancer(db, balancer, table):
    shard(db, "ReplicatedMergeTree('/tables/{database}/part', '{replica}') ORDER BY id")
    assert (
        len(
            set(
                db.each(
                    f"SELECT uuid FROM system.tables WHERE database = '{{db}}' AND name = '{table}'"
                )
            )
        )
        == 2
    )
    db.import_table("clickhouse", table)
    query = f"SELECT count(*) > 0 FROM clickhouse.{table}"
    for balancer.node in (1, 0):
        assert db.session().value(query)

    db.on(
        0,
        "CREATE TABLE {db}.other AS {db}.part ENGINE ReplicatedMergeTree('/{db}', 'r') ORDER BY id",
    )
    db.on(0, "CREATE TABLE {db}.over AS {db}.part ENGINE Distributed(pair, {db}, other)")
    db.on(0, f"EXCHANGE TABLES {{db}}.{table} AND {{db}}.{'other' if table == 'part' else 'over'}")
    assert db.error(query).sqlstate == "42501"


def test_a_review_that_knows_a_replica_by_its_uuid_holds(db):
    shard(db, "ReplicatedMergeTree('/tables/{database}/part', '{replica}') ORDER BY id")
    db.import_table("clickhouse", "part")
    uuid = db.on(0, "SELECT uuid FROM system.tables WHERE database = '{db}' AND name = 'part'")
    db.run("UPDATE weir.tables SET identity = $1, kept_by = NULL", [uuid.strip()])
    assert db.session().value("SELECT count(*) FROM clickhouse.part") == 10


def test_the_target_of_a_refreshable_view_stays_open(db):
    def uuid():
        return db.on(
            0, "SELECT uuid FROM system.tables WHERE database = '{db}' AND name = 'totals'"
        )

    shard(db)
    db.on(0, "CREATE TABLE {db}.totals (n UInt64) ENGINE MergeTree ORDER BY n")
    db.on(
        0,
        "CREATE MATERIALIZED VIEW {db}.filler REFRESH EVERY 1 YEAR TO {db}.totals EMPTY"
        " AS SELECT count() AS n FROM {db}.part",
        allow_experimental_refreshable_materialized_view="1",
    )
    log_in_with_only_select(db)
    db.import_table("clickhouse", "totals")
    for _ in range(2):
        before = uuid()
        db.on(0, "SYSTEM REFRESH VIEW {db}.filler")
        wait_until(lambda before=before: uuid() != before, "the refresh")
        assert db.value("TABLE clickhouse.totals") == 10
    db.on(0, "DROP VIEW {db}.filler SYNC")
    db.on(0, "CREATE OR REPLACE TABLE {db}.totals (n UInt64) ENGINE MergeTree ORDER BY n")
    assert db.error("TABLE clickhouse.totals").sqlstate == "42501"


def test_a_materialised_view_in_an_ordinary_database(db):
    db.on(0, "DROP DATABASE {db} SYNC")
    db.on(0, "CREATE DATABASE {db} ENGINE Ordinary", allow_deprecated_database_ordinary="1")
    db.on(0, "CREATE TABLE {db}.feed (k Int32, v Int32) ENGINE Null")
    db.on(
        0,
        "CREATE MATERIALIZED VIEW {db}.kept ENGINE ReplacingMergeTree ORDER BY k"
        " AS SELECT * FROM {db}.feed",
    )
    for value in (1, 2):
        db.on(0, f"INSERT INTO {{db}}.feed VALUES (1, {value})")
    db.import_table("clickhouse", "kept")
    assert db.rows("TABLE clickhouse.kept") == [(1, 2)]


def test_slow_and_paused_readers_outlast_the_send_timeout(db):
    rows = 8_000_000
    db.on(0, "CREATE TABLE {db}.noise (n Int64) ENGINE MergeTree ORDER BY tuple()")
    db.import_table("clickhouse", "noise")
    db.on(0, f"INSERT INTO {{db}}.noise SELECT toInt64(intHash64(number)) FROM numbers({rows})")
    steady, paused = db.session(), db.session()
    for reader in (steady, paused):
        reader.run("BEGIN; DECLARE c CURSOR FOR TABLE clickhouse.noise; MOVE 1000 c")
    steps = SEND_TIMEOUT * 10
    for _ in range(steps):
        steady.run("MOVE 1000 c")
        time.sleep(0.25)
    assert steady.run("MOVE ALL c").rowcount == rows - 1000 * (steps + 1)
    assert paused.run("MOVE ALL c").rowcount == rows - 1000
