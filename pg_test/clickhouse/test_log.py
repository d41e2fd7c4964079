"""No join key and no personal constant is in the text of a statement, which ClickHouse logs."""

import pytest

from governed import classify
from rig import cluster

EMAIL, USER = "u17@x.io", 7000017
PEOPLE = """
SELECT i AS id, 'u' || i || '@x.io' AS email, 7000000::bigint + i AS user_id,
       date '1980-01-01' + i AS born, (i % 5)::text AS plan
FROM generate_series(1, 40) i UNION ALL SELECT 41, NULL, NULL, NULL, NULL"""


@pytest.fixture(scope="module")
def db(module_db):
    db = module_db
    db.table("people", PEOPLE)
    db.table("wanted", "SELECT * FROM heap.people WHERE id IN (17, 18)")
    for source in ("iceberg", "clickhouse"):
        classes = {"email": "email", "user_id": "user_id", "born": "birth_date"}
        classify(db, f"{source}.people", classes)
    for class_ in classes.values():
        db.run(f"SELECT weir.grant_pii(current_user::regrole, '{class_}', '1 hour', 'tests')")
    return db


def sent(db, query):
    """The statements as they were sent, with their keys. The rows must be those of heap tables."""
    with db.trial():
        db.run("SELECT weir.reveal('tests')")
        reference = query.replace("clickhouse.", "heap.").replace("iceberg.", "heap.")
        assert sorted(db.rows(query), key=str) == sorted(db.rows(reference), key=str)
        lines = db.plan(query, "ANALYZE").splitlines()
    return "\n".join(line for line in lines if "Remote SQL" in line)


def is_clean(text):
    return not any(part in text for part in ("u17", str(USER), "1980-01-18", "3669"))


@pytest.mark.parametrize("other", ["heap", "iceberg"])
@pytest.mark.parametrize("key", ["email", "user_id", "born", "id"])
def test_join_keys_travel_apart(db, other, key):
    text = sent(
        db,
        f"SELECT p.id FROM clickhouse.people p JOIN {other}.wanted w USING ({key}) WHERE w.id < 99",
    )
    assert "IN _values_1" in text and is_clean(text)


@pytest.mark.parametrize(
    ("condition", "is_sent"),
    [
        (f"email = '{EMAIL}'", True),
        (f"'{EMAIL}' <> email", True),
        (f"email NOT IN ('{EMAIL}', 'b')", True),
        (f"user_id IN ({USER}, NULL) OR id = 3", True),
        ("born = '1980-01-18'", True),
        ("split_part(email, '@', 1) = 'u17'", True),
        ("email LIKE 'u17%'", False),
        ("email ~ '^u17'", False),
        ("strpos(email, 'u17') > 0", False),
        (f"user_id BETWEEN {USER} AND {USER}", False),
    ],
)
def test_so_do_constants_beside_a_personal_column(db, condition, is_sent):
    text = sent(db, f"SELECT id FROM clickhouse.people WHERE ({condition}) AND plan <> '9'")
    assert is_clean(text) and "'9'" in text
    assert ("_values_1" in text) == is_sent


@pytest.mark.parametrize(
    "query",
    [
        # No steward has called wanted.email personal.
        "SELECT w.id FROM clickhouse.wanted w JOIN iceberg.people p USING (email)"
        f" WHERE p.email = '{EMAIL}'",
        "SELECT w.n FROM (SELECT user_id, count(*) AS n FROM clickhouse.wanted GROUP BY 1) w"
        f" JOIN clickhouse.people p USING (user_id) WHERE p.user_id = {USER}",
        f"SELECT count(*) FILTER (WHERE email = '{EMAIL}') FROM clickhouse.people",
        f"SELECT plan FROM clickhouse.people GROUP BY 1 HAVING min(user_id) <> {USER}",
        f"SELECT id FROM clickhouse.people ORDER BY email = '{EMAIL}', id LIMIT 3",
        "SELECT id FROM (SELECT id, lag(email) OVER (ORDER BY id) AS e FROM clickhouse.people) p"
        f" WHERE e = '{EMAIL}'",
        "SELECT id FROM clickhouse.people"
        " WHERE email = (SELECT email FROM heap.wanted WHERE id = 17)",
    ],
)
def test_in_any_clause(db, query):
    assert is_clean(sent(db, query))


@pytest.mark.parametrize(
    ("key", "ends"),
    [
        ("7000017::bigint + i * 999", ["7000017", "19987017"]),
        ("'u17-' || i", ["u17-0", "u17-9999"]),
    ],
)
def test_the_ends_of_a_range_are_no_keys(db, tmp_name, key, ends):
    keys = f"SELECT {key} AS k FROM generate_series(0, {{}}) i"
    db.table(tmp_name, keys.format(60000), sources=["clickhouse"])
    db.run(
        f"CREATE TABLE heap.{tmp_name}_keys AS {keys.format(13000)}; ANALYZE heap.{tmp_name}_keys"
    )
    text = sent(
        db, f"SELECT count(*) FROM clickhouse.{tmp_name} JOIN heap.{tmp_name}_keys USING (k)"
    )
    assert ">=" in text and not any(end in text for end in ends)


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        ("String", r"(''), ('value'), ('a''b\\c'), ('\r\n--'), ('é'), ('NULL')"),
        ("Nullable(Int8)", "(-128), (127), (NULL)"),
        ("UInt64", "(18446744073709551615), (0)"),
        ("Decimal(9, 2)", "(-0.05), (1234567.89)"),
        ("Decimal(38, 10)", "('-9999999999999999999999999999.9999999999'), (1)"),
        ("Float64", "(0.1), (-0.0), (nan)"),
        ("Enum8('a' = 1, 'b' = 2)", "('a'), ('b')"),
        ("FixedString(3)", "('a'), ('abc')"),
        (
            "UUID",
            "('01234567-89ab-cdef-0123-456789abcde0'), ('11234567-89ab-cdef-0123-456789abcde0')",
        ),
        ("Date32", "('1901-02-03'), ('2024-01-01')"),
        ("DateTime('Asia/Tokyo')", "(0), (1700000000)"),
        ("DateTime64(3, 'Asia/Tokyo')", "('2024-01-01 00:00:00.12'), ('2024-01-01 00:00:00')"),
        ("DateTime64(9)", "('2024-01-01 00:00:00.123456789'), ('2024-01-01 00:00:00')"),
    ],
)
def test_a_key_of_each_type_finds_its_row(db, tmp_name, stored, values):
    db.clickhouse(
        f"CREATE TABLE {tmp_name} (k {stored}, n UInt8) ENGINE MergeTree ORDER BY tuple()"
    )
    db.clickhouse(f"INSERT INTO {tmp_name} (k) VALUES {values}")
    db.clickhouse(f"INSERT INTO {tmp_name} SELECT k, 1 FROM {tmp_name}, numbers(3000) AS copies")
    db.import_table("clickhouse", tmp_name)
    db.run(f"CREATE TABLE heap.{tmp_name} AS TABLE clickhouse.{tmp_name}")
    # A local numeric is no key for a scan, so these come from Iceberg.
    keys = f"SELECT k, row_number() OVER () AS at FROM heap.{tmp_name} WHERE n = 0"
    db.table(f"{tmp_name}_keys", keys, sources=["iceberg"])
    join = f"SELECT count(*) FROM clickhouse.{tmp_name} JOIN iceberg.{tmp_name}_keys USING (k)"
    for condition in ("at = 1", "at = 2", "at > 0"):
        assert ("_values_1" in sent(db, f"{join} WHERE {condition}")) == (stored != "Float64")


def test_no_node_of_a_cluster_logs_them(db):
    with cluster.two_nodes() as nodes, db.trial():
        nodes.on_each("CREATE TABLE part (id Int32, email String) ENGINE MergeTree ORDER BY email")
        nodes.on_each(
            "INSERT INTO part SELECT number, concat('u', number, '@x.io') FROM numbers(99)"
        )
        nodes.on(0, f"CREATE TABLE whole AS part ENGINE Distributed({cluster.NAME}, default, part)")
        db.run(
            f"CREATE SERVER pair FOREIGN DATA WRAPPER weir_clickhouse"
            f" OPTIONS (url '{nodes.urls[0]}');"
            " CREATE USER MAPPING FOR PUBLIC SERVER pair"
            " OPTIONS (user 'reader', password 'reader-secret');"
            ' IMPORT FOREIGN SCHEMA "default" LIMIT TO (whole) FROM SERVER pair INTO public'
        )
        classify(db, "whole", {"email": "email"})
        db.run("SELECT weir.reveal('tests')")
        for rest in (
            "JOIN heap.wanted w USING (email) WHERE w.id = 17",
            f"WHERE email = '{EMAIL}'",
            "WHERE email LIKE 'u17@%'",
        ):
            assert db.column(f"SELECT whole.id FROM whole {rest}") == [17, 17]
        nodes.on_each("SYSTEM FLUSH LOGS")
        for log in nodes.on_each("SELECT * FROM system.query_log"):
            assert "_values_1" in log and "u17" not in log


@pytest.mark.parametrize("condition", [f"email = '{EMAIL}'", "email LIKE 'u17@%' AND plan = '2'"])
def test_so_do_a_row_policy_s_constants(db, tmp_name, condition):
    role = db.role(tmp_name)
    with db.trial():
        db.run(
            f"SELECT weir.create_row_policy('own', 'clickhouse.people', '{role}', $1)", [condition]
        )
        db.run(f"GRANT USAGE ON SCHEMA clickhouse TO {role}")
        db.run(f"GRANT SELECT ON clickhouse.people TO {role}")
        db.run(f"SET LOCAL ROLE {role}")
        query = "SELECT id FROM clickhouse.people"
        assert db.rows(query) == [(17,)]
        (text,) = (line for line in db.plan(query).splitlines() if "Remote SQL" in line)
        assert is_clean(text) and " WHERE " in text
