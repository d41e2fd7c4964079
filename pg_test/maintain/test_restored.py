"""A restored or cloned database leaves its original's REST tables alone."""

from contextlib import contextmanager

import pytest

from lake.managed import Managed
from models.pipeline import define, run
from rig.session import Session


@contextmanager
def copy_of(db, how):
    copy = f"{db.name}_copy"
    if how == "dump":
        db.cluster.run("pg_dump", "-Fc", "-f", db.directory / "dump", db.name)
        db.run(f"CREATE DATABASE {copy}")
        db.cluster.run("pg_restore", "-d", copy, db.directory / "dump")
    else:
        db.run(f"CREATE DATABASE {copy} TEMPLATE {db.name}")
    try:
        with Session(db.cluster.connect(copy)) as staging:
            yield staging
    finally:
        db.run(f"DROP DATABASE {copy} WITH (FORCE)")


@pytest.mark.parametrize("how", ["dump", "template"])
def test_a_copy_changes_nothing_until_it_takes_over(db, how):
    t = Managed(db, "made", "lake").create("id int, note text")
    db.table("imported", "id int", [(1,)], sources=["iceberg"])
    db.run("INSERT INTO made VALUES (1, 'a')")
    db.run("INSERT INTO made VALUES (2, 'b'); INSERT INTO iceberg.imported VALUES (2)")
    model = f"{db.name}.model"
    define(db, model, "TABLE heap.imported", server="lake")
    run(db, model)
    db.run("INSERT INTO heap.imported VALUES (2)")
    outsider = db.role("outsider")
    tables = [t, Managed(db, "imported", "lake"), Managed(db, "model", "lake")]
    before = [table.load().metadata_location for table in tables]
    with copy_of(db, how) as staging:
        for statement in (
            "INSERT INTO made VALUES (3, 'c')",
            "UPDATE made SET note = ''",
            "DELETE FROM made",
            "TRUNCATE made",
            "TRUNCATE iceberg.imported",
            "ALTER FOREIGN TABLE made DROP note",
            "ALTER FOREIGN TABLE made OPTIONS (partition_by 'id')",
            "CALL weir.compact('made')",
            "CALL weir.expire_snapshots('made', '0')",
            "CALL weir.remove_orphans('made', '0')",
            f"CALL weir.run('{model}')",
            f"{t.statement('id int', 'twin')}; SELECT weir.approve('twin'); TRUNCATE twin",
        ):
            error = staging.error(statement)
            assert error.sqlstate == "55000" and "weir.take_over()" in str(error), statement
        assert staging.value("SELECT count(*) FROM made") == 2
        assert staging.error(f"SET ROLE {outsider}; SELECT weir.take_over()").sqlstate == "42501"
        assert [table.load().metadata_location for table in tables] == before
        db.run("INSERT INTO made VALUES (3, 'c')")

        staging.run("SELECT weir.manage('made'); DELETE FROM made WHERE id = 1")
        assert staging.error("TRUNCATE iceberg.imported").sqlstate == "55000"
        assert staging.value("SELECT weir.take_over()") == 2
        staging.run("TRUNCATE iceberg.imported")
        assert run(staging, model)[0] == "succeeded"
        assert [len(table.rows()) for table in tables] == [2, 0, 2]
