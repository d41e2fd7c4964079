"""Connections: users, TLS, failures of every kind, and cancellation."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlencode

import pytest

from lake import front
from rig import clickhouse
from rig.daemon import wait_until
from rig.session import literal

pytestmark = pytest.mark.skipif(
    "WEIR_CLICKHOUSE_URL" in os.environ,
    reason="needs the users and certificate of the rig's server",
)

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Relay:
    """Stands before ClickHouse, to give the user a profile, damage results or stop answering."""

    def __init__(self):
        self.statements, self.profile, self.frozen = [], {}, False
        self.tamper = lambda body: (body, len(body))

    def __call__(self, request):
        self.statements.append(request.body.decode())
        if self.frozen:
            return front.Response(sent="nothing", then="stall")
        target = f"{request.target}&{urlencode(self.profile)}"
        response = front.clickhouse(replace(request, target=target))
        if "ArrowStream" not in target:
            return response
        body, length = self.tamper(response.body)
        then = "go on" if length == len(body) else "close"
        return front.Response(response.status, body, {"Content-Length": str(length)}, then=then)


def point(db, url):
    db.run(f"ALTER SERVER events OPTIONS (SET url {literal(url)})")


def log_in(db, user, password=None):
    password = clickhouse.USERS[user].password if password is None else password
    db.run(
        "ALTER USER MAPPING FOR PUBLIC SERVER events"
        f" OPTIONS (SET user {literal(user)}, SET password {literal(password)})"
    )


def load(db):
    rows = "SELECT n AS id, nullif(n % 3, 0) AS k FROM generate_series(1, 9) n"
    db.table("t", rows, sources=["clickhouse"])


@pytest.fixture
def proxy(db):
    with front.serving(relay := Relay()) as served:
        point(db, served.url)
        load(db)
        yield relay


def fails(db, query, sqlstate, *words):
    error = db.error(query)
    assert error.sqlstate == sqlstate, error
    for word in ('"events"', *words):
        assert word in str(error)
    assert db.value("SELECT 1") == 1
    return str(error)


def steps(db):
    return [(step, ok) for step, ok, *_ in db.rows("SELECT * FROM weir.check('events')")]


def test_https_needs_a_trusted_certificate(db):
    point(db, clickhouse.own_url("https"))
    imported = f"IMPORT FOREIGN SCHEMA {db.clickhouse_database} FROM SERVER events INTO clickhouse"
    fails(db, imported, "08006", "certificate")
    assert steps(db) == [("address", True), ("tls", False)]
    authority = literal(clickhouse.CA_CERTIFICATE.read_text())
    db.run(f"ALTER SERVER events OPTIONS (ADD ca_certificate {authority})")
    assert steps(db) == [("address", True), ("tls", True), ("login", True)]
    load(db)
    assert db.value("SELECT sum(id) FROM clickhouse.t") == 45


def test_wrong_password(db):
    load(db)
    log_in(db, "writer", "canary")
    assert "canary" not in fails(db, "TABLE clickhouse.t", "28000", "password")
    assert steps(db) == [("address", True), ("login", False)]


def test_closed_port_wrong_path_and_missing_table(db):
    load(db)
    db.clickhouse("DROP TABLE t")
    fails(db, "TABLE clickhouse.t", "42P01", "does not exist")
    imported = f"IMPORT FOREIGN SCHEMA {db.name} FROM SERVER events INTO heap"
    point(db, f"{clickhouse.own_url()}/elsewhere")
    fails(db, imported, "08006", "HTTP port")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point(db, f"http://127.0.0.1:{closed.getsockname()[1]}")
        fails(db, imported, "08006", "refused")
        assert steps(db) == [("address", False)]


def test_a_silent_server_fails_and_a_slow_query_or_a_waking_service_does_not(db, proxy):
    db.run(
        "CREATE SERVER direct FOREIGN DATA WRAPPER weir_clickhouse"
        f" OPTIONS (url {literal(clickhouse.own_url())})"
    )
    db.clickhouse("CREATE TABLE gate (seconds UInt8) ENGINE Log")
    db.clickhouse(
        "CREATE VIEW slow AS SELECT sum(sleepEachRow(1)) AS n"
        " FROM numbers(assumeNotNull((SELECT sum(seconds) FROM gate))) SETTINGS max_block_size = 1"
    )
    db.run(f"IMPORT FOREIGN SCHEMA {db.name} LIMIT TO (slow) FROM SERVER direct INTO clickhouse")
    db.run("SELECT weir.approve('clickhouse.slow')")
    db.clickhouse("INSERT INTO gate VALUES (10)")
    proxy.frozen = True
    awake_at = time.monotonic() + 10

    def waking(request):
        time.sleep(max(awake_at - time.monotonic(), 0))
        return front.clickhouse(request)

    with ThreadPoolExecutor() as pool, front.serving(waking) as asleep:
        slow = pool.submit(db.session().value, "TABLE clickhouse.slow")
        woken = pool.submit(
            db.session().run,
            "CREATE SERVER asleep FOREIGN DATA WRAPPER weir_clickhouse"
            f" OPTIONS (url '{asleep.url}');"
            f" IMPORT FOREIGN SCHEMA {db.name} LIMIT TO (t) FROM SERVER asleep INTO iceberg",
        )
        fails(db, "TABLE clickhouse.t", "08006", "does not answer")
        assert slow.result() == 0
        woken.result()


def test_a_cut_or_damaged_result_is_an_error(db, proxy):
    def closes_cleanly(keep):
        return lambda body: (keep(body), len(keep(body)))

    for tamper in (
        closes_cleanly(lambda body: body.removesuffix(END_OF_STREAM)),
        closes_cleanly(lambda body: body[:-4]),
        closes_cleanly(lambda body: body[: len(body) // 2]),
        closes_cleanly(lambda body: b""),
        closes_cleanly(lambda body: body + b"more"),
        closes_cleanly(lambda body: body[:8] + bytes(reversed(body[8:]))),
        lambda body: (body[:-20], len(body)),
        lambda body: (body, len(body) + 1),
    ):
        proxy.tamper = tamper
        fails(db, "TABLE clickhouse.t", "08006", "incomplete")


@pytest.mark.parametrize("rows", [10, 2_000_000], ids=["before the status", "after a 200"])
def test_a_remote_error_shows_no_value(db, rows):
    db.clickhouse("CREATE TABLE gate (n UInt64) ENGINE Log")
    db.clickhouse(
        "CREATE VIEW broken AS WITH assumeNotNull((SELECT sum(n) FROM gate)) AS last"
        " SELECT toInt32(if(number + 1 = last, 'canary', '1')) AS n, cityHash64(number) AS noise"
        " FROM numbers(last)"
    )
    db.import_table("clickhouse", "broken")
    db.clickhouse(f"INSERT INTO gate VALUES ({rows})")
    query = "CREATE TABLE copied AS TABLE clickhouse.broken"
    assert "canary" not in fails(db, query, "HV000", "CANNOT_PARSE_TEXT")


@pytest.mark.parametrize("stop", ["pg_cancel_backend", "pg_terminate_backend"])
def test_stopping_a_statement_kills_the_remote_query(db, stop):
    db.clickhouse("CREATE TABLE gate (n UInt64) ENGINE Log")
    db.clickhouse(
        "CREATE VIEW endless AS SELECT sleepEachRow(0.1) AS n"
        " FROM numbers(assumeNotNull((SELECT sum(n) FROM gate))) SETTINGS max_block_size = 1"
    )
    db.import_table("clickhouse", "endless")
    db.clickhouse("INSERT INTO gate VALUES (600)")

    def running():
        mine = f"query LIKE '%sum%{db.name}%endless%' AND query NOT LIKE '%system.processes%'"
        return int(db.clickhouse(f"SELECT count() FROM system.processes WHERE {mine}"))

    victim = db.session()
    with ThreadPoolExecutor() as pool:
        error = pool.submit(victim.error, "SELECT sum(n) FROM clickhouse.endless")
        wait_until(running, "the query to start")
        db.run(f"SELECT {stop}({victim.pid})")
        assert error.result().sqlstate in ("57014", "57P01")
    wait_until(lambda: not running(), "the query to stop")


def test_tables_of_a_statement_share_one_look_at_the_catalog(db, proxy):
    db.table("u", "SELECT 1 AS id", sources=["clickhouse"])
    proxy.statements.clear()
    assert db.value("SELECT count(*) FROM clickhouse.t JOIN clickhouse.u USING (id)") == 1
    assert sum("system.columns" in sql for sql in proxy.statements) == 1


QUERIES = [
    "SELECT a.id, b.id, b.k FROM t a LEFT JOIN t b ON a.k = b.id + 1",
    "SELECT count(*), sum(id), min(id) FROM t WHERE id > 99",
    "SELECT id, k IN (1, 5) FROM t WHERE k NOT IN (2, 7)",
    "SELECT id FROM t WHERE k NOT IN (SELECT k FROM t WHERE id > 7)",
    "SELECT k, count(DISTINCT id) FROM t GROUP BY k",
]
PROFILE = {
    "join_use_nulls": 1,
    "join_default_strictness": "ANY",
    "transform_null_in": 1,
    "aggregate_functions_null_for_empty": 1,
    "empty_result_for_aggregation_by_empty_set": 1,
    "prefer_column_name_to_alias": 1,
    "short_circuit_function_evaluation": "disable",
    "output_format_arrow_string_as_string": 0,
}


@pytest.mark.parametrize(
    ("profile", "computes"),
    [
        ({"readonly": 1}, True),
        (PROFILE | {"readonly": 2}, True),
        (PROFILE | {"readonly": 1}, False),
    ],
    ids=["read-only", "settings overridden", "settings stuck"],
)
def test_a_users_settings_do_not_show(db, proxy, profile, computes):
    proxy.profile = profile
    db.reconnect()
    for query in QUERIES:
        db.same(query, plan="any", pushdowns=["on"])
    assert ("GROUP BY" in db.plan_on("clickhouse", QUERIES[-1])) == computes


@pytest.mark.parametrize("readonly", [1, 2])
@pytest.mark.parametrize("setting", ["limit", "offset", "use_query_cache"])
def test_a_profile_neither_cuts_nor_caches_a_result(db, proxy, setting, readonly):
    """Or else the error names the setting, which this user may not change."""
    db.table("u", "SELECT 1 AS id", sources=["clickhouse"])
    proxy.profile = {setting: 1, "readonly": readonly}
    query = "SELECT t.id FROM clickhouse.t, clickhouse.u"
    db.reconnect()
    if readonly == 1 and db.answer(query).sqlstate:
        fails(db, query, "42501", f"'{setting}'", "readonly to 2")
        return
    assert len(db.rows(query)) == 9
    db.clickhouse("INSERT INTO t VALUES (10, 1)")
    assert len(db.rows(query)) == 10
    assert steps(db) == [("address", True), ("login", True)]
    db.run(f"IMPORT FOREIGN SCHEMA {db.name} FROM SERVER events INTO iceberg")
    assert db.value("SELECT count(*) FROM pg_foreign_table") == 4


@pytest.mark.parametrize("readonly", [1, 2])
def test_clickhouses_rewrites_change_no_answer(db, proxy, readonly):
    rows = [(1, "10.5", -5), (7, "82.99", -8), (None, "3.25", -(2**63)), (None, None, None)]
    db.table("u", "quantity int, amount numeric(9,2), n bigint", rows, sources=["clickhouse"])
    proxy.profile = {"readonly": readonly}
    db.reconnect()
    remainders = ", ".join(f"n % {by}, quantity % {by}" for by in (4, -4, 3, 1, -1, -(2**63)))
    for query in (
        "SELECT sum(CASE WHEN quantity < 5 THEN 0 ELSE amount END) FROM u GROUP BY n IS NULL",
        "SELECT sum(CASE WHEN quantity < 5 THEN 0 ELSE n END) FROM u GROUP BY quantity",
        "SELECT sum(CASE WHEN quantity < 5 THEN 0 ELSE 1 END) FROM u GROUP BY quantity",
        "SELECT count(CASE WHEN quantity < 5 THEN NULL ELSE amount END) FROM u",
        "SELECT min(CASE WHEN quantity < 5 THEN NULL ELSE amount END) FROM u GROUP BY quantity",
        "SELECT DISTINCT 3 FROM u",
        "SELECT DISTINCT true, -1 FROM u",
        "SELECT DISTINCT 1 FROM u JOIN u v ON u.quantity = v.n WHERE v.quantity > 0",
        "SELECT right(n::text, -1), right(n::text, -3), right(n::text, 1) FROM u",
        "SELECT count(*) FROM u WHERE quantity > 9 GROUP BY quantity IS NULL AND false",
        f"SELECT {remainders}, amount * -1 % 0.04 FROM u GROUP BY n, quantity, amount",
        "SELECT count(*) FROM u WHERE n % -4 = -1",
        "SELECT count(*) FROM u WHERE quantity::float8 > '5e-324'",
    ):
        db.same(query, sources=["clickhouse"], pushdowns=["on"])


@pytest.mark.parametrize("fails_first", [False, True])
def test_an_old_release_is_refused(db, fails_first):
    """Release 23.10 does not know a setting that the read of the catalog asks for."""
    load(db)
    unknown = b"Code: 115. DB::Exception: Unknown setting. (UNKNOWN_SETTING) (version 23.10.1.1)\n"
    version = clickhouse.query("SELECT version()").strip()

    def old(request):
        if fails_first and b"getSetting" in request.body:
            return front.Response(404, unknown)
        response = front.clickhouse(request)
        return replace(response, body=response.body.replace(version, b"23.10.1.1"))

    with front.serving(old) as served:
        point(db, served.url)
        fails(db, "TABLE clickhouse.t", "0A000", "23.10, which is too old", "24.8")
        assert steps(db) == [("address", True), ("login", False)]


def test_a_result_is_never_silently_cut_short(db, proxy):
    """The settings change while this backend knows the table, and before a new one has seen it."""
    breaks = {"max_block_size": 1, "max_result_rows": 2, "result_overflow_mode": "break"}
    assert len(db.rows("TABLE clickhouse.t")) == 9
    proxy.profile = breaks | {"readonly": 2}
    fails(db, "TABLE clickhouse.t", "HV000", "TOO_MANY_ROWS")
    proxy.profile = breaks | {"readonly": 1}
    assert db.error("TABLE clickhouse.t").sqlstate in ("42501", "55000")
    fails(db.session(), "TABLE clickhouse.t", "55000", "result_overflow_mode = break")


@pytest.mark.parametrize("tables", ["clickhouse.t", "clickhouse.other, clickhouse.t"])
def test_a_known_table_is_checked_for_every_statement(db, proxy, tables):
    db.table("other", "SELECT 1 AS n", sources=["clickhouse"])
    db.rows(f"SELECT * FROM {tables}")
    proxy.statements.clear()
    db.rows(f"SELECT * FROM {tables}")
    *checks, _ = [sql for sql in proxy.statements if not sql.startswith("KILL")]
    assert sorted("system.mutations" in check for check in checks) == [False, True]
    assert not any("system.columns" in check for check in checks)
    db.clickhouse("ALTER TABLE t MODIFY COLUMN id Nullable(String)")
    assert db.error(f"SELECT * FROM {tables}").sqlstate == "42501"
    assert db.rows(f"SELECT k FROM {tables}")
    db.clickhouse("CREATE TABLE twin AS t")
    db.clickhouse("EXCHANGE TABLES t AND twin")
    assert db.error(f"SELECT k FROM {tables}").sqlstate == "42501"


def test_a_read_only_login(db):
    log_in(db, "reader")
    load(db)
    assert db.rows("SELECT k, sum(id) FROM clickhouse.t GROUP BY k ORDER BY k LIMIT 1") == [(1, 12)]
