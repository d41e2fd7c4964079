"""weir.expire_snapshots and weir.remove_orphans."""

import json
import os
import time
import uuid
from pathlib import Path

import pytest

from lake.managed import Managed
from rig.database import approve_unmasked
from rig.session import Session


@pytest.fixture
def db(module_db):
    return module_db


def overwrite(t, *values):
    """A snapshot for each value, with a file of its own."""
    for value in values:
        t.db.run(f"TRUNCATE {t}; INSERT INTO {t} VALUES ({value})")
    return t.snapshots()


def call(t, procedure, arguments=""):
    t.db.run(f"CALL weir.{procedure}('{t}'{arguments and ', '}{arguments})")
    return t.db.notices[-1].partition(": ")[2]


def plant(t, name, days_old=0, content=b"x"):
    path = Path(t.store()[1], name)
    path.parent.mkdir(exist_ok=True)
    path.parent.chmod(0o777)
    path.write_bytes(content)
    os.utime(path, (time.time() - days_old * 86400,) * 2)
    return path


def edit_metadata(t, change):
    """Has the embedded catalog name a changed copy of the metadata file."""
    path = Path(t.load().metadata_location.removeprefix("file://"))
    metadata = json.loads(path.read_text())
    change(metadata)
    metadata["metadata-log"].append(
        {"metadata-file": path.as_uri(), "timestamp-ms": metadata["last-updated-ms"]}
    )
    copy = path.with_name(f"{int(path.name[:5]) + 1:05}-{uuid.uuid4()}.metadata.json")
    copy.write_text(json.dumps(metadata))
    point(t, copy.as_uri())


def point(t, location):
    pointer = "UPDATE weir.iceberg_tables SET metadata_location = $1 WHERE table_name = $2"
    t.db.run(pointer, [location, t.name])


def test_expiry_deletes_just_what_no_kept_snapshot_needs(db, t):
    overwrite(t.create("id int"), 1, 2)
    db.run(f"INSERT INTO {t} VALUES (3)")
    snapshots = t.snapshots()
    assert call(t, "expire_snapshots", "'1 hour'") == "expired 0 snapshots"
    assert call(t, "expire_snapshots", "'0', retain_last => 2").startswith("expired 1 snapshot,")
    assert t.snapshots() == snapshots[1:]
    call(t, "expire_snapshots", "'0'")
    assert (t.snapshots(), t.rows()) == (snapshots[2:], [(2,), (3,)])
    assert t.stored("data") == t.used()
    table = t.load()
    current = table.current_snapshot()
    needed = [current.manifest_list, *(m.manifest_path for m in current.manifests(table.io))]
    avro = {name for name in t.stored("metadata") if name.endswith(".avro")}
    assert avro == {Path(location).name for location in needed}


def test_tags_branches_and_their_retention_are_kept(db, local):
    t = local.create("id int")
    ids = overwrite(t, *range(8))
    refs = {
        "audit": {"snapshot-id": ids[0], "type": "tag"},
        "work": {"snapshot-id": ids[3], "type": "branch", "min-snapshots-to-keep": 2},
    }
    edit_metadata(t, lambda metadata: metadata["refs"].update(refs))
    keep = {"history.expire.min-snapshots-to-keep": "3"}
    edit_metadata(t, lambda metadata: metadata.setdefault("properties", {}).update(keep))
    call(t, "expire_snapshots", "'0'")
    call(t, "remove_orphans", "'0'")
    kept = [0, 2, 3, 5, 6, 7]
    assert t.snapshots() == [ids[n] for n in kept] and len(t.stored("data")) == len(kept)
    for n in kept:
        assert t.load().scan(snapshot_id=ids[n]).to_arrow().to_pylist() == [{"id": n}]


def test_expiry_keeps_what_a_foreign_table_pins(db, t):
    ids = overwrite(t.create("id int"), 1, 2, 3)
    options = f"schema_name '{db.name}', table_name '{t}', snapshot_id '{ids[0]}'"
    db.run(f"CREATE FOREIGN TABLE {t}_then (id int) SERVER {t.server} OPTIONS ({options})")
    approve_unmasked(db, f"{t}_then")
    assert call(t, "expire_snapshots", "'0'").endswith(f"kept what is pinned by public.{t}_then")
    assert t.snapshots() == [ids[0], ids[2]]
    assert db.rows(f"TABLE {t}_then") == [(1,)]
    db.run(f"DROP FOREIGN TABLE {t}_then")
    call(t, "expire_snapshots", "'0'")
    assert t.snapshots() == ids[2:] and t.stored("data") == t.used()


@pytest.mark.parametrize("expired_by", ["Weir", "another engine"])
def test_an_attached_metadata_file_keeps_its_snapshot_s_files(db, local, expired_by):
    t = local.create("id int")
    overwrite(t, 1)
    db.run(f"SELECT weir.attach('public.{t}_then', 'local_lake', '{t.load().metadata_location}')")
    approve_unmasked(db, f"{t}_then")
    overwrite(t, 2, 3)
    if expired_by != "Weir":
        edit_metadata(t, lambda metadata: metadata.update(snapshots=metadata["snapshots"][2:]))
    call(t, "expire_snapshots", "'0'")
    call(t, "remove_orphans", "'0'")
    db.run("SELECT weir.clear_cache()")
    assert db.rows(f"TABLE {t}_then") == [(1,)] and len(t.stored("data")) == 2


def test_what_another_engine_expired_waits_for_a_running_transaction(db, local):
    t = local.create("id int")
    overwrite(t, 1)
    with db.session() as reader:
        reader.run("SET weir.cache_size = 0; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        overwrite(t, 2)
        edit_metadata(t, lambda metadata: metadata.update(snapshots=metadata["snapshots"][1:]))
        assert "kept 1 that running transactions" in call(t, "expire_snapshots", "'0'")
        assert reader.rows(f"TABLE {t}") == [(1,)]
        reader.run("COMMIT")
    call(t, "expire_snapshots", "'0'")
    assert t.stored("data") == t.used()


def test_expiry_keeps_what_a_running_transaction_reads(db, t):
    overwrite(t.create("id int"), 1)
    reader = db.session()
    reader.run("SET weir.cache_size = 0; BEGIN ISOLATION LEVEL REPEATABLE READ")
    # The embedded catalog is read as of the transaction's first statement, whatever that is.
    reader.run("SELECT 1" if t.server == "local_lake" else f"SELECT count(*) FROM {t}")
    db.run(f"DELETE FROM {t}; INSERT INTO {t} VALUES (2)")
    assert "running transactions" in call(t, "expire_snapshots", "'0'")
    assert reader.rows(f"TABLE {t}") == [(1,)]
    reader.run("COMMIT")
    call(t, "expire_snapshots", "'0'")
    assert len(t.snapshots()) == 1


def test_erased_values_leave_storage_and_the_cache(db, t):
    erased, cache = uuid.uuid4().hex, db.cluster.data / "pgsql_tmp.weir_cache"
    other = Managed(db, f"{t}_other", t.server).create("id int, note text")
    db.run("SELECT weir.clear_cache()")
    db.run(f"INSERT INTO {t.create('id int, note text')} VALUES (1, '{erased[:14]}'), (2, 'kept')")
    db.run(f"INSERT INTO {other} VALUES (1, 'bystander')")
    db.run(f"TABLE {t}; TABLE {other}")

    def cached(text):
        return any(text.encode() in entry.read_bytes() for entry in cache.iterdir())

    assert cached(erased[:14])
    old = t.used()
    db.run(f"DELETE FROM {t} WHERE id = 1")
    call(t, "compact")
    call(t, "expire_snapshots", "'0'")
    assert not cached(erased[:14]) and cached("bystander")
    assert t.stored("data") == t.used() and not old & t.used()
    assert db.rows(f"TABLE {t}") == [(2, "kept")]


def test_orphans_are_deleted_once_they_are_old(db, local):
    t = local.create("id int")
    ids = overwrite(t, 1, 2)
    for path in Path(t.store()[1]).glob("*/*"):
        os.utime(path, (path.stat().st_mtime - 9 * 86400,) * 2)
    before = t.stored("data") | t.stored("metadata")
    old = [plant(t, name, 4) for name in ("data/p=a%20b/lost.parquet", "metadata/lost.avro")]
    others = ("notes/readme", "data/_SUCCESS", "metadata/version-hint.text")
    spared = [plant(t, "data/new.parquet", 2), *(plant(t, name, 9) for name in others)]
    said = "2 orphan files of 2 bytes; spared 1 recent one"
    assert call(t, "remove_orphans", "dry_run => true") == f"would delete {said}"
    assert all(path.exists() for path in old)
    assert call(t, "remove_orphans") == f"deleted {said}"
    assert [path.exists() for path in old + spared] == [False] * 2 + [True] * 4
    assert before <= t.stored("data") | t.stored("metadata")
    assert t.load().scan(snapshot_id=ids[0]).to_arrow().to_pylist() == [{"id": 1}]


def test_orphans_of_a_rest_table(db, tmp_name):
    t = Managed(db, tmp_name, "lake").create("id int")
    overwrite(t, 1, 2)
    (store, path), before = t.store(), t.stored("data") | t.stored("metadata")
    with store.open_output_stream(f"{path}/data/lost.parquet") as lost:
        lost.write(b"x")
    assert call(t, "remove_orphans").endswith("spared 1 recent one")
    assert call(t, "remove_orphans", "'0'").startswith("deleted 1 orphan file ")
    assert t.stored("data") | t.stored("metadata") == before


def test_a_running_write_keeps_its_files(db, t):
    t.create("id int")
    db.run(t.statement("id int", f"{t}_twin") + f"; SELECT weir.approve('{t}_twin')")
    writer = db.session()
    with writer.connection.transaction():
        # Reading makes it put the row in a file.
        writer.run(f"INSERT INTO {t}_twin VALUES (1); TABLE {t}_twin")
        assert call(t, "remove_orphans", "'0'").endswith("spared 1 recent one")
    assert t.rows() == [(1,)]


def test_a_catalog_that_is_behind_its_storage_deletes_nothing(db, local):
    t = local.create("id int")
    overwrite(t, 1, 2)
    restored = t.load().metadata_location
    overwrite(t, 3, 4, 5)
    point(t, restored)
    # Nor does a write of its own bring it up to date.
    overwrite(t, 6)
    before = t.stored("data")
    for procedure in ("remove_orphans", "expire_snapshots"):
        error = db.error(f"CALL weir.{procedure}('{t}', '0')")
        assert error.sqlstate == "55000" and "newer metadata" in str(error)
    assert t.stored("data") == before


def test_a_copy_of_the_embedded_catalog_deletes_nothing_until_it_takes_over(db, local):
    t, copy = local.create("id int"), f"{db.name}_copy"
    overwrite(t, 1)
    db.cluster.run("pg_dump", "-Fc", "-f", db.directory / "dump", db.name)
    db.run(f"CREATE DATABASE {copy}")
    try:
        db.cluster.run("pg_restore", "-d", copy, db.directory / "dump")
        with Session(db.cluster.connect(copy)) as staging:
            staging.run(f"DROP FOREIGN TABLE {t}; {t.statement('id int')}")
            staging.run(f"CALL weir.compact('{t}', true)")
            for procedure in ("remove_orphans", "expire_snapshots"):
                assert staging.error(f"CALL weir.{procedure}('{t}', '0')").sqlstate == "55000"
            assert t.rows() == [(1,)]
            staging.run(f"SELECT weir.manage('{t}')")
            staging.run(f"CALL weir.expire_snapshots('{t}', '0')")
            assert "expired 2 snapshots" in staging.notices[-1]
    finally:
        db.run(f"DROP DATABASE {copy} WITH (FORCE)")


def test_a_shared_location_or_shared_files_are_refused(db, local):
    t, other = local.create("id int"), Managed(db, f"{local}_other").create("id int")
    overwrite(t, 1, 2)
    theirs = Path(other.load().metadata_location.removeprefix("file://"))
    planted = [plant(t, f"metadata/{theirs.name}", 9, theirs.read_bytes()), plant(t, "data/x", 9)]
    assert "shares its location" in str(db.error(f"CALL weir.remove_orphans('{t}')"))
    planted.pop(0).unlink()
    edit_metadata(t, lambda m: m.setdefault("properties", {}).update({"gc.enabled": "false"}))
    for procedure in ("remove_orphans", "expire_snapshots"):
        assert "gc.enabled" in str(db.error(f"CALL weir.{procedure}('{t}', '0')"))
    assert planted[0].exists() and len(t.snapshots()) == 2


def test_an_unreadable_manifest_stops_orphan_removal(db, local):
    t = local.create("id int")
    overwrite(t, 1, 2)
    Path(t.load().snapshots()[0].manifest_list.removeprefix("file://")).unlink()
    before = t.stored("data")
    assert db.session().error(f"CALL weir.remove_orphans('{t}', '0')").sqlstate == "58P01"
    assert t.stored("data") == before
    call(t, "expire_snapshots", "'0'")
    call(t, "remove_orphans", "'0'")
    assert t.stored("data") == t.used()


@pytest.mark.parametrize("arguments", ["'-1 day'", "NULL", "'1 day', 0"])
def test_bad_arguments(db, local, arguments):
    t = local.create("id int")
    assert db.error(f"CALL weir.expire_snapshots('{t}', {arguments})").sqlstate == "22023"
