"""Position deletes, equality deletes and deletion vectors, against a model of the specification."""

import random

import pyarrow as pa
import pytest

from lake.checks import rows_every_way
from lake.writer import Table, column, struct_of

FIELDS = [column(1, "id", "long"), column(2, "k", "int"), column(3, "s", "string")]
SCHEMA = pa.schema({"id": pa.int64(), "k": pa.int32(), "s": pa.string()})


@pytest.fixture
def table(module_db, tmp_name):
    return Table(f"{module_db.directory}/{tmp_name}", FIELDS, version=3)


def rows(*values):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, v, strict=True)) for v in values], SCHEMA)


def ids(db, name):
    return [int(id) for (id,) in rows_every_way(db, f"SELECT id FROM {name} ORDER BY id")]


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_deletes(module_db, table, tmp_name, seed):
    chance = random.Random(seed)
    partitioned = seed % 2 == 1
    if partitioned:
        table.partition_by(("identity", "k"))
    files, dead, positions, vectored = [], set(), {}, set()

    def random_row(id, k):
        k = k if partitioned else chance.choice([None, *range(12)])
        return {"id": id, "k": k, "s": chance.choice([None, "", *"abcdefgh", "long" * 9])}

    for step in range(10):
        k = chance.choice([None, 1, 2])
        partition = [k] if partitioned else []
        new = [random_row(step * 100 + n, k) for n in range(chance.randrange(20, 60))]
        data = table.data(pa.Table.from_pylist(new, SCHEMA), partition, row_group_size=16)
        visible = [(file, held) for file, held, at in files if at == partition]
        files.append((data, new, partition))
        positions[data.path] = set()

        # Equality deletes spare the rows of their own commit; position deletes do not.
        names = chance.choice([["id"], ["s"], ["k", "s"], ["id", "s"], ["id", "k"]])
        keys = [
            {n: row[n] for n in names} for _, held, _ in files for row in chance.sample(held, 2)
        ]
        keys = chance.sample(keys, 2)
        doomed = (row for _, held in visible for row in held if {n: row[n] for n in names} in keys)
        dead |= {row["id"] for row in doomed}
        key_schema = pa.schema(SCHEMA.field(n) for n in names)
        added = [data, table.equality_deletes(pa.Table.from_pylist(keys, key_schema), partition)]

        targets = [(f, held) for f, held in [*visible, (data, new)] if f.path not in vectored]
        chosen = {}
        for file, held in chance.sample(targets, min(len(targets), chance.randrange(1, 4))):
            picked = sorted(chance.sample(range(len(held)), 5))
            dead |= {held[at]["id"] for at in picked}
            positions[file.path] |= set(picked)
            if chance.random() < 0.3:
                added.append(table.vector(file, sorted(positions[file.path])))
                vectored.add(file.path)
            else:
                chosen[file.path] = picked
        if chosen:
            options = {"metrics": chance.random() < 0.5, "use_dictionary": chance.random() < 0.5}
            added.append(table.position_deletes(chosen, partition, row_group_size=4, **options))
        table.commit(*added)

    table.attach(module_db, tmp_name)
    live = [row for _, held, _ in files for row in held if row["id"] not in dead]
    assert dead and ids(module_db, tmp_name) == [row["id"] for row in live]
    summary = f"SELECT count(*), count(s), min(id), max(id) FROM {tmp_name}"
    expected = len(live), sum(row["s"] is not None for row in live), live[0]["id"], live[-1]["id"]
    assert rows_every_way(module_db, summary) == [tuple(map(str, expected))]
    wanted = [(str(row["id"]),) for row in live if row["s"] == "a"]
    limited = f"SELECT id FROM (SELECT id FROM {tmp_name} WHERE s = 'a' LIMIT {len(wanted)}) s"
    assert rows_every_way(module_db, f"{limited} ORDER BY id") == wanted


def test_a_warm_cache_follows_new_deletes(module_db, table, tmp_name):
    data = table.data(rows((1, 1, "a"), (2, 2, "b"), (3, 3, "c"), (4, 4, "d")))
    table.commit(data)
    table.attach(module_db, tmp_name)
    query = f"SELECT id FROM {tmp_name} ORDER BY id"
    assert module_db.column(query) == [1, 2, 3, 4]
    table.commit(table.position_deletes({data.path: [0]}))
    assert module_db.column(query) == [2, 3, 4]
    table.commit(table.equality_deletes(pa.table({"s": ["b"]})))
    assert module_db.column(query) == [3, 4]
    table.commit(table.vector(data, [0, 3]))
    assert module_db.column(query) == module_db.session().column(query) == [3]


def test_keys_follow_renames_promotions_and_drops(module_db, table, tmp_name):
    table.commit(table.data(rows((1, 10, "a"), (2, 20, "b"), (3, 30, "c"), (4, None, "d"))))
    table.commit(table.equality_deletes(pa.table({"k": pa.array([10], pa.int32())})))
    table.evolve(FIELDS[0], column(2, "s", "long"), column(3, "k", "string"))
    table.commit(table.equality_deletes(pa.table({"s": [None, 1 << 40]})))
    table.commit(table.equality_deletes(pa.table({"k": ["c"]})))
    table.evolve(FIELDS[0])
    table.attach(module_db, tmp_name)
    assert ids(module_db, tmp_name) == [2]


def test_a_key_that_old_files_lack_has_its_default(module_db, table, tmp_name):
    table.commit(table.data(rows((1, 1, "a"))))
    table.evolve(*FIELDS, column(4, "added", "long", default=7))
    table.commit(table.data(pa.table({"id": [2, 3], "added": [8, None]})))
    table.commit(table.equality_deletes(pa.table({"added": [7]})))
    table.attach(module_db, tmp_name)
    assert ids(module_db, tmp_name) == [2, 3]


def test_unpartitioned_equality_deletes_reach_every_partition(module_db, table, tmp_name):
    table.partition_by(("identity", "k"))
    table.commit(*(table.data(rows((k, k, "a"), (k + 10, k, "b")), [k]) for k in (1, 2)))
    table.partition_by()
    table.commit(table.equality_deletes(pa.table({"s": ["a"]})))
    table.attach(module_db, tmp_name)
    assert ids(module_db, tmp_name) == [11, 12]


def test_nested_and_nanosecond_keys(module_db, table, tmp_name):
    table.evolve(
        FIELDS[0],
        column(4, "at", "timestamp_ns"),
        column(5, "p", struct_of(column(6, "x", "long"))),
    )
    at = pa.array([1001, 1002, 5, 6, 7], pa.timestamp("ns"))
    points = [{"x": 1}, {"x": 1}, {"x": 2}, None, {"x": None}]
    table.commit(table.data(pa.table({"id": [1, 2, 3, 4, 5], "at": at, "p": points})))
    nested = table.equality_deletes(pa.table({"p": [{"x": 2}, {"x": None}]})).but(equality_ids=[6])
    table.commit(table.equality_deletes(pa.table({"at": at[:1]})), nested)
    table.attach(module_db, tmp_name)
    assert ids(module_db, tmp_name) == [2]
