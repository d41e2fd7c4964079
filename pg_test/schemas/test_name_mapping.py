"""Files without field ids, added before and after Weir alters the table."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lake.peers import lake_on


@pytest.fixture
def lake(db):
    with lake_on(db, "local_lake") as lake:
        lake.create("t", "id int, v text")
        add_file(lake, "first", id=pa.array([1], pa.int32()), v=["old"])
        lake.db.run("INSERT INTO heap.t VALUES (1, 'old')")
        yield lake


def add_file(lake, name, **columns):
    for path in lake.db.directory.rglob("*"):
        path.chmod(0o777)
    path = lake.db.directory / f"{name}.parquet"
    pq.write_table(pa.table(columns), path)
    lake.load("t").add_files([path.as_uri()])


def alter(lake, action):
    lake.db.run(f"ALTER TABLE iceberg.t {action}; ALTER TABLE heap.t {action}")
    lake.db.run("SELECT weir.approve('iceberg.t')")


def test_later_files_have_added_and_renamed_columns(lake):
    alter(lake, "ADD COLUMN n bigint, ADD COLUMN tags bigint[]")
    alter(lake, "RENAME COLUMN v TO w")
    add_file(lake, "second", id=pa.array([2], pa.int32()), w=["new"], n=[7], tags=[[8, 9]])
    lake.db.run("INSERT INTO heap.t VALUES (2, 'new', 7, '{8,9}')")
    assert len(lake.db.same("TABLE iceberg.t").rows) == 2
    lake.agree("t", readers=["PyIceberg"])
    alter(lake, "RENAME COLUMN w TO v")
    lake.db.same("TABLE iceberg.t")


def test_a_name_that_older_files_have_is_not_given_to_another_column(lake):
    alter(lake, "DROP COLUMN v")
    assert "name mapping" in str(lake.db.error("ALTER TABLE iceberg.t ADD COLUMN v text"))
