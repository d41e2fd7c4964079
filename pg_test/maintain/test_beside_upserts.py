"""Compaction beside another engine that commits deletes while the files are being rewritten."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from lake.peers import lake_on
from lake.writer import column
from rig.daemon import wait_until


@pytest.fixture(scope="module")
def lake(module_db):
    with lake_on(module_db, "local_lake") as lake:
        yield lake


def rows(note, *ids):
    return pa.table({"id": ids, "note": [note] * len(ids)})


def compact_beside(lake, name, table, *files):
    """The other engine commits `files` just before the compaction does."""
    db, keeper, holder = lake.db, lake.db.session(), lake.db.session()
    row = f"table_name = '{name}'"
    with ThreadPoolExecutor() as pool:
        with holder.connection.transaction():
            holder.run(f"SELECT FROM weir.iceberg_tables WHERE {row} FOR UPDATE")
            call = pool.submit(keeper.run, f"CALL weir.compact('iceberg.{name}')")
            wait_until(lambda: db.value(f"SELECT pg_blocking_pids({keeper.pid})"), "the commit")
            table.metadata_path = table.metadata_path.replace("/v1.", "/v2.")
            table.commit(*files)
            pointer = f"UPDATE weir.iceberg_tables SET metadata_location = $1 WHERE {row}"
            holder.run(pointer, [table.metadata_path])
        call.result()


def check(lake, name, expected):
    """Gives the data files' sequence numbers."""
    lake.db.run(f"TRUNCATE heap.{name}; INSERT INTO heap.{name} VALUES {expected}")
    lake.agree(name, readers=["Weir", "DuckDB"])
    numbers = f"SELECT sequence_number FROM weir.files('iceberg.{name}') WHERE content = 'data'"
    return sorted(lake.db.column(numbers))


@pytest.fixture
def table(lake, tmp_name):
    return lake.by_hand(tmp_name, column(1, "id", "long"), column(2, "note", "string"))


@pytest.mark.parametrize("also_by_position", [False, True])
def test_an_upsert_is_no_conflict(lake, table, tmp_name, also_by_position):
    table.commit(table.data(rows("a", 1, 2, 3)))
    table.commit(table.equality_deletes(pa.table({"id": [2]})), table.data(rows("b", 2)))
    lake.register(tmp_name, table)
    new = table.data(rows("c", 1, 9))
    files = [table.equality_deletes(pa.table({"id": [1, 3]})), new]
    if also_by_position:
        # As Flink does for a row that it wrote in the same commit. No bound names its file.
        files.append(table.position_deletes({new.path: [1]}, metrics=False))
    compact_beside(lake, tmp_name, table, *files)
    expected = "(1, 'c'), (2, 'b')" + ("" if also_by_position else ", (9, 'c')")
    assert check(lake, tmp_name, expected) == [2, 3]
    loaded = lake.load(tmp_name)
    manifests = loaded.current_snapshot().manifests(loaded.io)
    assert min(manifest.min_sequence_number for manifest in manifests) == 2


def test_the_deletes_stay_though_no_older_file_does(lake, table, tmp_name):
    table.commit(table.data(rows("a", 1, 2)), table.data(rows("a", 3)))
    lake.register(tmp_name, table)
    compact_beside(lake, tmp_name, table, table.equality_deletes(pa.table({"id": [1]})))
    assert check(lake, tmp_name, "(2, 'a'), (3, 'a')") == [1]


def test_a_delete_by_position_makes_it_start_again(lake, table, tmp_name):
    old = table.data(rows("a", 1, 2))
    table.commit(old, table.data(rows("a", 3)))
    lake.register(tmp_name, table)
    compact_beside(lake, tmp_name, table, table.position_deletes({old.path: [0]}, metrics=False))
    assert check(lake, tmp_name, "(2, 'a'), (3, 'a')") == [2]


def test_so_does_a_delete_in_a_partition_that_the_rows_are_leaving(lake, table, tmp_name):
    table.partition_by(("identity", "note"))
    table.commit(table.data(rows("a", 1, 2), ["a"]))
    keys = table.equality_deletes(pa.table({"id": [1]}), ["a"])
    table.partition_by(("truncate[10]", "id"))
    lake.register(tmp_name, table)
    compact_beside(lake, tmp_name, table, keys)
    assert check(lake, tmp_name, "(2, 'a')") == [2]
