"""Where R2, Glue and S3 Tables differ from other catalogs, as their stand-ins have it."""

import json
import re
from dataclasses import replace

import pytest

from lake import front
from lake.managed import Managed
from lake.services import HIVE_TABLE, SERVICES, standing_in, store_refusal
from rig import seaweed
from rig.daemon import wait_until

LARGE = (
    "INSERT INTO t SELECT i, (SELECT string_agg(sha512(int8send(i * 1000 + j)), '')"
    " FROM generate_series(1, 1000) j) FROM generate_series(1::bigint, 200) i"
)
"""Three parts' worth, which do not compress."""


@pytest.fixture
def t(db):
    return Managed(db, "t", "lake")


def sent(service, method, *query):
    requests = service.store.requests
    return [r for r in requests if r.method == method and set(query) <= r.query.keys()]


@pytest.mark.parametrize("name", SERVICES)
def test_a_table_s_life(db, t, name):
    with standing_in(db, name) as service:
        t.create("id bigint, noise bytea")
        db.run(LARGE)
        assert len(sent(service, "PUT", "partNumber")) == 3
        db.run("DELETE FROM t WHERE id > 2")
        db.run("ALTER TABLE t DROP COLUMN noise")
        for id in (3, 4):
            db.run(f"INSERT INTO t VALUES ({id})")
        db.run("CALL weir.compact('t')")
        db.run("CALL weir.expire_snapshots('t', older_than => '0')")
        assert t.rows() == db.rows("TABLE t ORDER BY 1") == [(1,), (2,), (3,), (4,)]
        assert len(t.snapshots()) == 1
        assert all(db.column("SELECT ok FROM weir.check('lake')"))
        if name != "s3tables":
            assert t.stored("data") == t.used()


def test_s3_tables_is_left_to_delete_files(db, t):
    with standing_in(db, "s3tables") as service:
        t.create("id int")
        db.run("BEGIN; INSERT INTO t SELECT generate_series(1, 9); DELETE FROM t WHERE id = 1")
        db.run("ROLLBACK")
        db.run("INSERT INTO t VALUES (1)")
        db.run("TRUNCATE t")
        db.run("CALL weir.expire_snapshots('t', older_than => '0')")
        assert re.search(r"expired 1 snapshot, and left \d+ files", str(db.notices[-1]))
        error = db.error("CALL weir.remove_orphans('t')")
        assert (error.sqlstate, "removes unused files itself" in str(error)) == ("0A000", True)
        assert not sent(service, "DELETE") and not sent(service, "GET", "list-type")


def test_glue_gets_a_location_from_the_namespace_or_the_server(db):
    def directory(name):
        location = Managed(db, name, "lake").create("id int").load().location()
        return re.sub("-[-0-9a-f]{36}$", "-UUID", location)

    with standing_in(db, "glue") as glue:
        assert directory("a") == f"s3://{seaweed.BUCKET}/{db.name}/a-UUID"
        glue.namespaces_have_locations = False
        error = db.error(Managed(db, "b", "lake").statement("id int"))
        assert "ADD location" in error.diag.message_hint
        db.run(f"ALTER SERVER lake OPTIONS (ADD location 's3://{seaweed.BUCKET}/own/')")
        assert directory("b") == f"s3://{seaweed.BUCKET}/own/{db.name}/b-UUID"


def test_an_import_names_what_it_cannot_read_and_goes_on(db, t):
    def answer(request):
        if request.path.endswith("/tables/denied"):
            return front.Response.refusal(403, "ForbiddenException")
        return glue.answer_catalog(request)

    with standing_in(db, "glue") as glue:
        t.create("id int")
        Managed(db, "denied", "lake").create("id int")
        importing = f"IMPORT FOREIGN SCHEMA {db.name} {{}} FROM SERVER lake INTO iceberg"
        for statement in (
            importing.format(f"LIMIT TO (t, {HIVE_TABLE})"),
            importing.format("EXCEPT (t, denied)"),
            Managed(db, HIVE_TABLE, "lake").statement("id int"),
        ):
            error = db.error(statement)
            assert (error.sqlstate, "not an Iceberg table" in str(error)) == ("42809", True)
        glue.catalog.answer = answer
        db.notices.clear()
        db.run(importing.format(""))
        imported = "SELECT relname::text FROM pg_class WHERE relnamespace = 'iceberg'::regnamespace"
        assert db.column(imported) == ["t"]
        assert HIVE_TABLE in str(db.notices) and "iceberg.denied" in str(db.notices)


@pytest.mark.parametrize("at", ["uploads", "partNumber=2", "completion"])
def test_keys_that_expire_during_an_upload_are_renewed(db, t, at):
    def answer(request):
        is_completion = request.method == "POST" and "uploadId" in request.query
        if r2.session == 0 and (is_completion if at == "completion" else at in request.target):
            r2.session = 1
        return r2.answer_store(request)

    with standing_in(db, "r2") as r2:
        t.create("id bigint, noise bytea")
        r2.store.answer = answer
        db.run(LARGE)
        assert r2.session == 1
        assert db.rows("SELECT count(DISTINCT noise), min(length(noise)) FROM t") == [(200, 64000)]


def test_an_upload_that_fails_is_abandoned(db, t):
    with standing_in(db, "r2") as r2:
        t.create("id bigint, noise bytea")
        r2.store.answer = lambda request: (
            store_refusal(403, "AccessDenied")
            if request.query.get("partNumber") == "3"
            else r2.answer_store(request)
        )
        assert db.error(LARGE).sqlstate == "28000"
        wait_until(lambda: sent(r2, "DELETE", "uploadId"), "the upload's end")
        assert t.snapshots() == []


KIND, KMS_KEY = "x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id"
OWN_KEY = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="
CUSTOM = {
    f"{KIND}-customer-algorithm": "AES256",
    f"{KIND}-customer-key": OWN_KEY,
    f"{KIND}-customer-key-md5": "hRasmdxgYDKV3nvbahU1MA==",
}


def test_the_encryption_that_a_catalog_names_is_asked_for(db, t):
    def answer(request):
        response = r2.answer_catalog(request)
        if b'"metadata"' not in response.body:
            return response
        loaded = response.json()
        loaded["config"] |= {"s3.sse.type": kind, "s3.sse.key": key}
        return replace(response, body=json.dumps(loaded).encode())

    with standing_in(db, "r2") as r2:
        t.create("id bigint, noise bytea")
        r2.catalog.answer = answer
        for kind, key, expected in [
            ("none", None, {}),
            ("s3", None, {KIND: "AES256"}),
            ("kms", None, {KIND: "aws:kms"}),
            ("KMS", "alias/lake", {KIND: "aws:kms", KMS_KEY: "alias/lake"}),
            ("dsse-kms", "alias/lake", {KIND: "aws:kms:dsse", KMS_KEY: "alias/lake"}),
            ("custom", OWN_KEY, CUSTOM),
        ]:
            r2.store.requests.clear()
            db.run(LARGE if key == OWN_KEY else "INSERT INTO t VALUES (1, 'x')")
            db.run("SELECT weir.clear_cache(); SELECT sum(id) FROM t")
            for request in sent(r2, "PUT") + sent(r2, "POST", "uploads") + sent(r2, "GET"):
                asked = {name: v for name, v in request.headers.items() if name.startswith(KIND)}
                is_needed = request.method != "GET" or key == OWN_KEY
                assert asked == (expected if is_needed else {}), (kind, request.target)
        kind = "newer"
        assert db.error("INSERT INTO t VALUES (1, 'x')").sqlstate == "0A000"
