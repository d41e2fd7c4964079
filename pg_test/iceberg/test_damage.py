"""Damaged, missing and unsupported files, and values that Postgres cannot hold."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pytest

from lake.checks import rows_every_way
from lake.writer import Table, column, list_of, struct_of

FIELDS = [column(1, "id", "long"), column(2, "s", "string")]
ROWS = pa.table({"id": range(500), "s": [f"canary {n}" for n in range(500)]})


@pytest.fixture
def table(module_db, tmp_name):
    """Attached while still sound, and empty."""
    table = Table(f"{module_db.directory}/{tmp_name}", FIELDS, version=3)
    table.attach(module_db, tmp_name)
    return table


@pytest.fixture
def files(table):
    data, other = table.data(ROWS, compression="zstd"), table.data(ROWS, compression="none")
    table.commit(data, other)
    deletes = {
        "positions": table.position_deletes({data.path: [1]}),
        "vector": table.vector(other, [2]),
        "equality": table.equality_deletes(pa.table({"id": [3]})),
    }
    table.commit(*deletes.values())
    paths = {name: file.path for name, file in deletes.items()} | {
        "metadata": table.metadata_path,
        "manifest list": table.snapshots[-1]["manifest-list"],
        "manifest": table.manifests[0]["manifest_path"],
        "data": data.path,
        "plain data": other.path,
    }
    return {name: Path(path) for name, path in paths.items()}


def failure(db, name, *expected):
    error = db.error(f"SELECT * FROM {name}")
    assert "canary" not in str(error)
    for text in (name, '"lake"', *expected):
        assert text in error.diag.message_primary
    return error.sqlstate


KINDS = ["metadata", "manifest list", "manifest", "data", "positions", "vector", "equality"]


@pytest.mark.parametrize("kind", KINDS)
def test_missing_truncated_and_overwritten_files(module_db, tmp_name, files, kind):
    path, content = files[kind], files[kind].read_bytes()
    path.unlink()
    assert failure(module_db, tmp_name, path.name, "does not exist") == "58P01"
    for damaged in (b"", content[:20], b"\x07" * len(content)):
        path.write_bytes(damaged)
        assert failure(module_db, tmp_name, path.name) == "XX001"
    path.write_bytes(content)
    assert module_db.value(f"SELECT count(s) FROM {tmp_name}") == 996


@pytest.mark.parametrize("kind", [*KINDS[1:], "plain data"])
def test_any_flipped_bytes_give_rows_or_a_clear_error(module_db, tmp_name, files, kind):
    chance, content, errors = random.Random(kind), files[kind].read_bytes(), 0
    for _ in range(40):
        damaged = bytearray(content)
        for _ in range(chance.randrange(1, 30)):
            damaged[chance.randrange(len(content))] = chance.choice(
                [0, 0xFF, chance.randrange(256)]
            )
        files[kind].write_bytes(damaged)
        module_db.run("SELECT weir.clear_cache()")
        answer = module_db.answer(f"SELECT count(id + 0), max(length(s)) FROM {tmp_name}")
        if answer.sqlstate:
            errors += 1
            assert answer.sqlstate != "XX000" and tmp_name in answer.message, answer.message
            assert "canary" not in answer.message
    assert errors


@pytest.mark.parametrize(
    ("changes", "sqlstate", "cause"),
    [
        ({"file_format": "ORC"}, "0A000", "ORC format"),
        ({"file_format": "AVRO"}, "0A000", "Avro format"),
        ({"key_metadata": b"key"}, "0A000", "encrypted"),
        ({"record_count": 499}, "XX001", "number of rows"),
    ],
)
def test_data_files_that_are_refused(module_db, tmp_name, table, changes, sqlstate, cause):
    file = table.data(ROWS).but(**changes)
    table.commit(file)
    assert failure(module_db, tmp_name, Path(file.path).name, cause) == sqlstate


def test_an_encrypted_footer(module_db, tmp_name, files):
    files["data"].write_bytes(files["data"].read_bytes()[:-4] + b"PARE")
    assert failure(module_db, tmp_name, "encrypted") == "0A000"


def test_an_encrypted_snapshot(module_db, tmp_name, table, files):
    table.snapshots[-1]["key-id"] = "key"
    table.save()
    assert failure(module_db, tmp_name, "encrypted") == "0A000"


def test_a_later_format_version(module_db, tmp_name, table):
    table.put(table.metadata_path, json.dumps({"format-version": 4}).encode())
    assert failure(module_db, tmp_name, "format version 4") == "0A000"


def test_a_file_without_field_ids(module_db, tmp_name, table):
    table.commit(table.data(ROWS, ids=False))
    assert failure(module_db, tmp_name, "no name mapping") == "0A000"


def test_a_column_of_another_type(module_db, tmp_name, table):
    table.commit(table.data(pa.table({"id": ["canary"]}), metrics=False))
    assert failure(module_db, tmp_name, 'column "id" is not of type long') == "XX001"


def test_an_unknown_storage_scheme(module_db, tmp_name, table):
    table.commit(table.data(ROWS).but(file_path="hdfs://127.0.0.1/a.parquet"))
    assert failure(module_db, tmp_name, '"hdfs" is not supported') == "0A000"


def test_errors_leave_out_partition_directories(module_db, tmp_name, table):
    table.commit(table.data(ROWS).but(file_path=f"{table.location}/email=canary/a.parquet"))
    assert failure(module_db, tmp_name, "a.parquet") == "58P01"


NOT_UTF8 = pa.array([b"fine", b"canary\xff"]).view(pa.string())
BAD_VALUES = {
    "nul": ("string", pa.array(["fine", "canary\0"])),
    "utf8": ("string", NOT_UTF8),
    "utf8 in an array": (list_of(3, "string"), pa.ListArray.from_arrays([0, 1, 2], NOT_UTF8)),
    "utf8 in a struct": (
        struct_of(column(3, "s", "string")),
        pa.StructArray.from_arrays([NOT_UTF8], "s"),
    ),
    "date": ("date", pa.array([0, -3_000_000], pa.date32())),
    "timestamp": ("timestamp", pa.array([0, 2**62], pa.timestamp("ms"))),
    "time": ("time", pa.array([0, 10**12], pa.int64()).view(pa.time64("us"))),
    "variant": (
        "variant",
        pa.array([{"metadata": b"\1\0\0", "value": v} for v in (b"\0", b"\xfe")]),
    ),
}


@pytest.mark.parametrize("dictionary", [False, True])
@pytest.mark.parametrize("kind", BAD_VALUES)
def test_a_bad_value_fails_only_when_returned(module_db, tmp_name, kind, dictionary):
    name, values = BAD_VALUES[kind]
    table = Table(f"{module_db.directory}/{tmp_name}", [FIELDS[0], column(2, "odd", name)], 3)
    rows = pa.table({"id": [1, 2], "odd": values})
    table.commit(table.data(rows, metrics=False, use_dictionary=dictionary))
    table.attach(module_db, tmp_name)
    assert len(rows_every_way(module_db, f"SELECT * FROM {tmp_name} WHERE id = 1")) == 1
    error = module_db.error(f"SELECT * FROM {tmp_name}")
    assert error.sqlstate.startswith("22") and "canary" not in str(error)
    assert "odd" in str(error) and tmp_name in str(error)


def test_a_changed_value_fails_its_pages_checksum(module_db, tmp_name, table):
    file = table.data(ROWS, compression="none", write_page_checksum=True)
    table.commit(file)
    path = Path(file.path)
    path.write_bytes(path.read_bytes().replace(b"canary 250", b"canary 052"))
    assert failure(module_db, tmp_name, path.name) == "XX001"
