"""The rig's own promises: other tests mean nothing if ClickHouse or the comparison is wrong."""

import http.client
import ssl
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from rig import clickhouse
from rig.answer import Answer, Column, difference, is_ordered
from rig.daemon import wait_until
from rig.home import RigError
from rig.session import left_to_postgres


def post(body, headers=None, **fields):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(clickhouse.own_url()).netloc)
    connection.request("POST", f"/?{urllib.parse.urlencode(fields)}", body, headers or {})
    return connection.getresponse()


def is_running(query_id):
    return (
        post(f"SELECT count() FROM system.processes WHERE query_id = '{query_id}'").read() != b"0\n"
    )


@pytest.mark.parametrize("rows", [0, 1, 1_000_000])
def test_clickhouse_sends_one_arrow_stream(rows):
    query = f"SELECT number FROM numbers({rows}) SETTINGS max_threads = 1"
    stream = post(query, default_format="ArrowStream").read()
    assert stream.endswith(b"\xff\xff\xff\xff\0\0\0\0")
    assert pa.ipc.open_stream(stream).read_all().num_rows == rows


def test_clickhouse_is_the_chosen_release_and_takes_formats_and_settings():
    query = "SELECT version(), getSetting('max_threads') AS t, ' FORMAT x' AS f FORMAT CSV;"
    version, rest = post(query, max_threads="3").read().split(b",", 1)
    assert version.startswith(f'"{clickhouse.RELEASE}.'.encode())
    assert rest == b'3," FORMAT x"\n'


def test_clickhouse_takes_inserts_and_says_when_it_rejects_one(db):
    db.clickhouse("CREATE TABLE t (a Int32, CONSTRAINT positive CHECK a > 0) ENGINE Memory")
    db.clickhouse("INSERT INTO t VALUES (1)")
    db.clickhouse("INSERT INTO t FORMAT CSV\n2\n")
    post(iter([b"4\n"]), query=f"INSERT INTO {db.name}.t FORMAT TSV").read()
    with pytest.raises(RigError, match="VIOLATED_CONSTRAINT"):
        db.clickhouse("INSERT INTO t FORMAT CSV\n-1\n")
    assert db.clickhouse("SELECT sum(a) FROM t") == "7\n"


@pytest.mark.parametrize(
    ("user", "password", "query", "code"),
    [
        ("writer", "wrong", "SELECT 1", "516"),
        ("reader", "reader-secret", "SELECT 1", None),
        ("reader", "reader-secret", "SELECT 1 SETTINGS max_threads = 7", "164"),
        ("tuner", "tuner-secret", "SELECT 1 SETTINGS max_threads = 7", None),
        ("tuner", "tuner-secret", "CREATE DATABASE refused", "164"),
        ("default", "", "SELECT * FROM absent", "60"),
        ("default", "", "SELECT " + " " * 300_000 + "1", "62"),
    ],
    ids=range(7),
)
def test_clickhouse_refuses_as_a_server_does(user, password, query, code):
    response = post(query, {"X-ClickHouse-User": user, "X-ClickHouse-Key": password})
    assert response.getheader("X-ClickHouse-Exception-Code") == code
    assert (response.status == 200) == (code is None)


def test_clickhouse_reports_a_late_error_after_a_200():
    response = post("SELECT number, throwIf(number = 2000000) FROM numbers(3000000)")
    assert response.status == 200
    try:
        body = response.read()
    except http.client.IncompleteRead as cut:
        body = cut.partial
    assert b"Code: 395" in body


def test_clickhouse_kills_by_query_id(db):
    with ThreadPoolExecutor() as pool:
        endless = "SELECT sum(sleepEachRow(0.01)) FROM numbers(6000) SETTINGS max_block_size = 1"
        response = pool.submit(post, endless, query_id=db.name)
        wait_until(lambda: is_running(db.name), "the query to start")
        post(f"KILL QUERY WHERE query_id = '{db.name}' ASYNC").read()
        assert response.result().getheader("X-ClickHouse-Exception-Code") == "394"


def test_clickhouse_stops_a_query_whose_reader_has_gone(db):
    post("SELECT number FROM system.numbers", query_id=db.name).close()
    wait_until(lambda: not is_running(db.name), "the query to stop")


def test_clickhouse_speaks_https_and_keeps_the_connection():
    connection = http.client.HTTPSConnection(
        urllib.parse.urlsplit(clickhouse.own_url("https")).netloc,
        context=ssl.create_default_context(cafile=clickhouse.CA_CERTIFICATE),
    )
    sockets = set()
    for number in (b"1", b"2"):
        connection.request("POST", "/", b"SELECT " + number)
        assert connection.getresponse().read() == number + b"\n"
        sockets.add(connection.sock)
    assert len(sockets) == 1


def answer(*values, type=25):
    return Answer([Column("c", type, -1)], [(value,) for value in values])


@pytest.mark.parametrize(
    ("expected", "actual", "ordered", "agree"),
    [
        (answer("a", "b"), answer("b", "a"), False, True),
        (answer("a", "b"), answer("b", "a"), True, False),
        (answer("a", "a", "b"), answer("a", "b", "b"), False, False),
        (answer("a"), answer("a", "a"), True, False),
        (answer(None), answer(""), False, False),
        (answer("1", type=20), answer("1", type=23), False, False),
        (answer("1.0", type=1700), answer("1.00", type=1700), False, False),
        (answer("0.3", "1", type=701), answer("1", "0.30000000000000004", type=701), False, True),
        (answer("0.3", type=701), answer("0.3001", type=701), False, False),
        (answer("NaN", type=701), answer("Infinity", type=701), True, False),
        (Answer(sqlstate="22012"), Answer(sqlstate="22012"), False, True),
        (Answer(sqlstate="22012"), Answer(sqlstate="XX000"), False, False),
        (answer(), Answer(sqlstate="22012"), False, False),
    ],
)
def test_comparison(expected, actual, ordered, agree):
    assert (difference(expected, actual, ordered) is None) == agree


def test_only_the_outermost_order_counts():
    assert is_ordered("SELECT ')' FROM t ORDER\nBY (a)")
    assert not is_ordered("SELECT 'order by', rank() OVER (ORDER BY f(a)) FROM t")


def test_work_left_to_postgres_is_noticed():
    assert not left_to_postgres("Custom Scan (Weir)\n  Hash Join\n    Postgres Input")
    assert left_to_postgres("Sort\n  ->  Custom Scan (Weir)")
    assert left_to_postgres("Custom Scan (Weir)\n  In Postgres: f(a) (why)")
