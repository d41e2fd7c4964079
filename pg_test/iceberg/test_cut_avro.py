"""Avro that is cut between two blocks is still valid, and a sound table may be miscounted."""

import io
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest

from lake.writer import Table, column

JAVA_BLOCK_BYTES = 64_000


@pytest.fixture
def table(module_db, tmp_name):
    """Has one snapshot, with a manifest of two files of one row."""
    table = Table(f"{module_db.directory}/{tmp_name}", [column(1, "id", "long")])
    table.commit(*(table.data(pa.table({"id": [id]})) for id in (1, 2)))
    table.attach(module_db, tmp_name)
    return table


@pytest.fixture
def count(module_db, tmp_name, table):
    def count():
        table.save()
        module_db.run("SELECT weir.clear_cache()")
        answer = module_db.answer(f"SELECT count(*) FROM {tmp_name}")
        if answer.sqlstate == "XX001" and "truncated" in answer.message:
            return "truncated"
        assert not answer.sqlstate, answer
        return int(answer.rows[0][0])

    return count


def beginnings(path, block_bytes):
    """The file in blocks of that size: its header alone, then one block more each time."""
    records, written = fastavro.reader(io.BytesIO(Path(path).read_bytes())), io.BytesIO()
    fastavro.writer(written, records.writer_schema, records, "deflate", block_bytes)
    content = written.getvalue()
    parts = [part + content[-16:] for part in content.split(content[-16:])[:-1]]
    assert len(parts) > 2
    return [b"".join(parts[: at + 1]) for at in range(len(parts))]


def assert_only_the_whole_is_read(path, contents, count, rows):
    for content in contents:
        Path(path).write_bytes(content)
        assert count() == (rows if content is contents[-1] else "truncated")


@pytest.mark.parametrize("parent", ["sound", "miscounted", "expired", "deleted"])
@pytest.mark.parametrize("block_bytes", [16_000, 16 << 10, JAVA_BLOCK_BYTES])
def test_a_list_cut_at_any_block(table, count, block_bytes, parent):
    table.manifests *= block_bytes // 50
    table.commit()
    if parent == "miscounted":
        for snapshot in table.snapshots:
            total = int(snapshot["summary"]["total-data-files"])
            snapshot["summary"]["total-data-files"] = str(total + 5000)
    elif parent == "expired":
        table.snapshots[0] = table.snapshots[0] | {"snapshot-id": 99}
    elif parent == "deleted":
        Path(table.snapshots[0]["manifest-list"]).unlink()
    path = table.snapshots[-1]["manifest-list"]
    contents = beginnings(path, block_bytes)
    assert_only_the_whole_is_read(path, contents, count, 2 * len(table.manifests))


def test_an_append_cut_at_blocks_of_any_size(table, count):
    for id in (3, 4):
        table.commit(table.data(pa.table({"id": [id]})))
    table.snapshots[-1]["summary"]["operation"] = "append"
    path = table.snapshots[-1]["manifest-list"]
    assert_only_the_whole_is_read(path, beginnings(path, 1), count, 4)


def test_a_list_that_has_lost_only_its_deletes(table, count):
    table.manifests *= 100
    table.commit(table.equality_deletes(pa.table({"id": [1]})))
    table.snapshots[-1]["summary"]["total-delete-files"] = "1"
    assert count() == 100
    # Go's library puts 100 records in a block.
    whole = table.snapshots.pop()
    table.manifests.pop()
    table.commit()
    table.snapshots[-1]["summary"] = whole["summary"]
    assert count() == "truncated"


@pytest.mark.parametrize("operation", ["append", "overwrite"])
@pytest.mark.parametrize(
    ("manifests", "totals", "counted"),
    [
        pytest.param(3, ["2", "50"], 2, id="too high from this commit on"),
        pytest.param(3, [None, "50"], 2, id="too high, after none"),
        pytest.param(100, ["52", "250"], 2, id="too high since an earlier commit"),
        pytest.param(100, ["2", "200"], 1, id="the list counts 1 for each manifest"),
        pytest.param(100, ["2", "7"], 2, id="too low"),
        pytest.param(100, ["2", "many"], 2, id="not a number"),
        pytest.param(100, ["2", None], 2, id="absent"),
    ],
)
def test_a_sound_list_with_wrong_totals(table, count, manifests, totals, counted, operation):
    table.manifests = [table.manifests[0] | {"added_files_count": counted}] * manifests
    table.commit()
    for snapshot, total in zip(table.snapshots, totals, strict=True):
        snapshot["summary"] = {"operation": operation} | (
            {"total-data-files": total} if total else {}
        )
    assert count() == 2 * manifests


@pytest.mark.parametrize("is_miscounted", [False, True])
def test_a_manifest_cut_at_any_block(table, count, is_miscounted):
    def commit(files):
        table.manifests.clear()
        table.commit(*[file] * files)
        return table.manifests[0], beginnings(table.manifests[0]["manifest_path"], JAVA_BLOCK_BYTES)

    # A miscounted manifest whose last block is just full cannot be told from a cut one.
    file = table.data(pa.table({"id": [1]}))
    files = 3 * len(list(fastavro.reader(io.BytesIO(commit(1500)[1][1])))) + 5
    listed, contents = commit(files)
    # Tools that rewrite paths leave the old length.
    counted = 1 if is_miscounted else files
    listed.update(manifest_length=len(contents[-1]) + 9, added_files_count=counted)
    table.commit()
    assert_only_the_whole_is_read(listed["manifest_path"], contents, count, files)
