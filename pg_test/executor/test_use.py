"""When the executor is used, by whom, what it is told, and what happens when it fails."""

import pytest

from executor.remote import executor, needs_executor
from governed import CANARY, acting, add_analyst, add_people, add_seen_copy
from lake.front import Response, serving, store
from rig import clickhouse, seaweed

pytestmark = needs_executor

TOTAL = "SELECT sum(id) FROM iceberg.numbers"


@pytest.fixture(scope="module")
def remote(module_db):
    db = module_db
    db.table("numbers", "SELECT generate_series(1, 300) AS id", sources=["iceberg"], files=3)
    db.run("GRANT SELECT ON iceberg.numbers TO PUBLIC")
    add_people(db, sources=["iceberg"])
    add_seen_copy(db)
    db.analyst = add_analyst(db)
    with executor(db) as made:
        yield made


@pytest.fixture
def db(module_db, remote):
    remote.statements()
    module_db.notices.clear()
    with module_db.trial():
        yield module_db
    remote.profile.clear()


def assert_local(db, remote, reason):
    assert db.value(TOTAL) == 45150
    assert not remote.statements()
    assert reason in db.plan(TOTAL).partition("Not Sent: iceberg.numbers")[2]


def test_only_work_on_many_rows_is_sent(db, remote):
    db.run("ALTER SERVER lake OPTIONS (SET executor_min_rows '200')")
    for query, is_sent in {
        TOTAL: True,
        f"{TOTAL} WHERE id > 100": True,
        f"{TOTAL} WHERE id > 200": False,
        "SELECT id FROM iceberg.numbers WHERE id % 100 = 0": True,
        "SELECT id FROM iceberg.numbers ORDER BY id LIMIT 3": True,
        "SELECT id FROM iceberg.numbers": False,
        "SELECT count(*) FROM iceberg.numbers": False,
        "SELECT count(*) FROM (SELECT FROM iceberg.numbers WHERE id > 0 LIMIT 5) few": False,
    }.items():
        db.same(query, pushdowns=["on"])
        assert bool(remote.statements()) == is_sent, query
    db.run("ALTER SERVER lake OPTIONS (DROP executor_min_rows)")
    assert_local(db, remote, "fewer rows than executor_min_rows")


def test_no_personal_value_is_in_the_text_of_a_statement(db, remote):
    db.run("SELECT weir.grant_pii(current_user::regrole, 'email', '1 hour', 'a test')")
    db.run("SELECT weir.grant_all_rows(current_user::regrole, 'tenant'), weir.reveal('a test')")
    db.run("CREATE TABLE wanted AS SELECT email FROM heap.people WHERE id = 5; ANALYZE wanted")
    for query in (
        "SELECT id FROM iceberg.people JOIN wanted USING (email)",
        f"SELECT sum(id) FROM iceberg.people WHERE email = '{CANARY}5@example.com'",
    ):
        assert db.value(query) == 5
        (form,) = remote.statements()
        text, _, data = form.partition('filename="_values_1')
        assert CANARY in data and CANARY not in text


def test_policies_hold_and_no_secret_is_sent(db, remote):
    key = db.value("SELECT encode(key, 'hex') FROM weir.hash_key")
    shown = []
    for query in (
        "SELECT * FROM {}.people ORDER BY id",
        "SELECT count(*), sum(amount), sum(1 / (org - 2)), sum(1 / (org - 3)) FROM {}.people",
        "SELECT user_id, email, count(*) FROM {}.people GROUP BY 1, 2 ORDER BY 1",
        "SELECT count(*) FROM {}.people WHERE email IS NULL OR user_id < -40003",
    ):
        with acting(db, db.analyst):
            assert db.rows(query.format("iceberg")) == db.rows(query.format("seen"))
            shown.append(db.plan(query.format("iceberg"), "VERBOSE"))
        shown += [f"{r.target} {r.headers} {r.body}" for r in remote.front.requests]
        (statement,) = remote.statements()
        assert "`org`" in statement.rpartition("WHERE")[2]
    for secret in (seaweed.KEY, seaweed.SECRET, key[:16], CANARY):
        assert secret not in "".join(shown)


def test_the_choice_does_not_show_hidden_rows(db):
    db.run("ALTER SERVER lake OPTIONS (SET executor_min_rows '1')")
    with acting(db, db.analyst):
        query = "SELECT sum(amount) FROM iceberg.people WHERE id = {}"
        present, absent = (db.plan(query.format(id)).replace(str(id), "") for id in (-59, -77))
        assert "Remote SQL" in absent
        assert present == absent


def test_only_a_superuser_names_an_executor(db):
    owner = db.analyst
    db.run(f"GRANT USAGE ON FOREIGN DATA WRAPPER weir_iceberg TO {owner}")
    db.run(f"ALTER SERVER lake OWNER TO {owner}")
    for statement in (
        f"CREATE SERVER own FOREIGN DATA WRAPPER weir_iceberg OPTIONS (uri '{seaweed.rest_uri()}',"
        " executor 'compute', executor_collection 'c', executor_location 's3://b')",
        "ALTER SERVER lake OPTIONS (SET executor_location 's3://files')",
    ):
        with acting(db, owner):
            assert (
                db.error(statement).diag.message_primary == "permission denied to name an executor"
            )


@pytest.mark.parametrize(
    "change",
    [
        "DROP executor",
        "DROP executor_collection",
        "SET executor_location 'file:///srv'",
        "SET executor_min_rows '-1'",
        "SET executor_min_rows 'many'",
    ],
)
def test_bad_options_are_refused(db, change):
    assert db.error(f"ALTER SERVER lake OPTIONS ({change})").sqlstate == "22023"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("ALTER SERVER compute OWNER TO {role}", "no superuser owns"),
        ("ALTER SERVER compute RENAME TO other", "no superuser owns"),
        ("ALTER SERVER lake OPTIONS (SET executor 'local_lake')", "no superuser owns"),
        ("DROP USER MAPPING FOR PUBLIC SERVER compute", "no user mapping"),
        ("ALTER SERVER lake OPTIONS (SET executor_location 's3://ware')", "not beneath"),
        ("ALTER SERVER lake OPTIONS (SET executor_collection 'no`ne')", "could not run"),
        ("ALTER SERVER lake OPTIONS (ADD executor_cluster 'no''ne')", "could not run"),
    ],
)
def test_an_executor_that_cannot_be_used_is_not(db, remote, change, reason):
    db.run(change.format(role=db.analyst))
    assert_local(db, remote, reason)


def test_a_cluster_is_named_in_the_table_function(db, remote):
    db.run("ALTER SERVER lake OPTIONS (ADD executor_cluster 'absent')")
    details = []
    db.connection.add_notice_handler(lambda notice: details.append(notice.message_detail))
    db.run(TOTAL)
    call = f"s3Cluster('absent', `{db.name}`".encode()
    assert any(call in request.body for request in remote.front.requests)
    assert "CLUSTER_DOESNT_EXIST" in details[0]


def test_an_older_release_is_not_used(db, remote):
    version = clickhouse.query("SELECT version()").strip()

    def older(request):
        response = remote.front.answer(request)
        return Response(response.status, response.body.replace(version, b"25.3.1.1"))

    with serving(older) as front:
        db.run(f"ALTER SERVER compute OPTIONS (SET url '{front.url}')")
        assert_local(db, remote, "is older than ClickHouse 25.8")


@pytest.mark.parametrize(("user", "is_sent"), [("tuner", True), ("reader", False)])
def test_read_only_users(db, user, is_sent):
    if clickhouse.url() != clickhouse.own_url():
        pytest.skip("needs the users of the rig's server")
    db.run(f"""
        ALTER SERVER compute OPTIONS (SET url '{clickhouse.url()}');
        ALTER USER MAPPING FOR PUBLIC SERVER compute
          OPTIONS (SET user '{user}', password '{clickhouse.USERS[user].password}')""")
    assert db.value(TOTAL) == 45150
    assert ("Remote SQL" in db.plan(TOTAL)) == is_sent


def test_a_role_that_the_store_refuses_gets_nothing_through_the_executor(db, remote):
    def metadata_only(request):
        if "/data/" in request.path:
            return Response(403)
        return store(request)

    with serving(metadata_only) as front:
        db.run(f"""ALTER SERVER lake OPTIONS (SET "s3.endpoint" '{front.url}')""")
        assert "could not read file" in db.error(TOTAL).diag.message_primary
    assert not remote.front.requests


def test_an_executor_that_is_down_leaves_the_work_here(db, remote):
    with serving(lambda _: Response(503)) as down:
        db.run(f"ALTER SERVER compute OPTIONS (SET url '{down.url}')")
        assert_local(db, remote, 'server "compute"')
    assert db.notices[0].startswith('reading "iceberg.numbers" without its executor')


def test_a_failure_during_the_query_is_an_error(db, remote):
    def cut(request):
        response = remote.front.answer(request)
        return Response(body=response.body[:-8]) if "ArrowStream" in request.target else response

    with serving(cut) as front:
        db.run(f"ALTER SERVER compute OPTIONS (SET url '{front.url}')")
        assert db.error(TOTAL).sqlstate == "08006"
