"""Pruning never changes an answer, and does skip files."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg.transforms import parse_transform
from pyiceberg.types import IcebergType

from lake.checks import files_read
from lake.writer import Table, column
from rig import copies
from rig.session import literal

HOUR, DAY = 3_600_000_000, 86_400_000_000
DAYS = [-719162, -366, -365, -32, -31, -2, -1, 0, 1, 30, 31, 58, 59, 364, 365, 11016, 11017, 19000]
MICROS = [day * DAY + off for day in DAYS[1:] for off in (-1, 0, 1, HOUR - 1, HOUR)]
INTS = [-21, -20, -11, -10, -9, -1, 0, 1, 9, 10, 11, 127, 128, 255, 1000]
FLOATS = [float(text) for text in ["nan", "inf", "-inf", "0", "-0", "0.1", "-1.5", "1.5", "1e30"]]
TEXTS = ["", "a", "A", "ab", "ab%", "abc", "abd", "ac", "b", "é", "éa", "😀😀x", "z" * 300, "\x7f"]
CUT = ["identity", "bucket[4]", "truncate[10]"]
CALENDAR = ["identity", "bucket[5]", "year", "month", "day"]
# Iceberg's type: Arrow's type, the values in Iceberg's units, and the transforms.
TYPES = {
    "boolean": (pa.bool_(), [False, True], ["identity", "void"]),
    "int": (pa.int32(), [*INTS, 2**31 - 1, -(2**31) + 8], CUT),
    "long": (pa.int64(), [*INTS, 2**63 - 1, -(2**62)], CUT),
    "float": (pa.float32(), FLOATS, ["identity", "void"]),
    "double": (pa.float64(), FLOATS, ["identity", "void"]),
    "decimal(9, 2)": (pa.decimal128(9, 2), [Decimal(n).scaleb(-2) for n in [*INTS, -128]], CUT),
    "decimal(30, 1)": (pa.decimal128(30, 1), [Decimal(n).scaleb(-1) for n in [*INTS, 9**25]], CUT),
    "date": (pa.date32(), DAYS, CALENDAR),
    "time": (pa.time64("us"), [0, 1, HOUR, DAY - 1], ["identity", "bucket[3]"]),
    "timestamp": (pa.timestamp("us"), MICROS, [*CALENDAR, "hour"]),
    "timestamptz": (pa.timestamp("us", "UTC"), MICROS, [*CALENDAR, "hour"]),
    "string": (pa.string(), TEXTS, ["identity", "bucket[4]", "truncate[2]"]),
    "binary": (pa.binary(), [b"", b"\0", b"a", b"a\xff", b"a\xff\1", b"\xff\xff\1"], CUT[:2]),
    "uuid": (pa.uuid(), [bytes([n]) * 16 for n in (0, 1, 127, 128, 200, 255)], CUT[:2]),
}
TYPES["binary"][2].append("truncate[2]")


def predicate(chance, name, constants, depth=2):
    def constant():
        if name.startswith(("int", "long", "decimal")) and chance.random() < 0.4:
            return chance.choice(["-0.105", "0.095", "-9.5", "10.0", "10.5", "1", "5000000000"])
        return chance.choice(constants)

    if depth and chance.random() < 0.4:
        left, right = (predicate(chance, name, constants, depth - 1) for _ in range(2))
        return f"{chance.choice(['', 'NOT '])}({left} {chance.choice(['AND', 'OR'])} {right})"
    v = 'v COLLATE "C"' if name == "string" and chance.random() < 0.7 else "v"
    forms = [
        *(f"{v} {sign} {constant()}" for sign in ("=", "=", "<>", "<", "<=", ">", ">=")),
        f"{constant()} < {v}",
        f"v {chance.choice(['', 'NOT '])}IN ({constant()}, {constant()}, {constant()})",
        f"v IS {chance.choice(['', 'NOT '])}NULL",
        f"v IS DISTINCT FROM {constant()}",
        f"v IN (SELECT v FROM heap.{{t}} WHERE id % 37 = {chance.randrange(37)})",
    ]
    if name == "string":
        pattern = chance.choice(["a%", "ab%", "ab\\%", "a_c", "é%", "%c", "😀😀%", "abc", "\x7f%"])
        forms += [f"v {word} {literal(pattern)}" for word in ("LIKE", "NOT LIKE", "^@")]
    return chance.choice(forms)


@pytest.mark.parametrize("name", TYPES)
def test_pruning_keeps_every_matching_row(module_db, tmp_name, name):
    """One table has files under each transform, with and without metrics."""
    arrow, values, transforms = TYPES[name]
    chance = random.Random(name)
    table = Table(
        f"{module_db.directory}/{tmp_name}", [column(1, "id", "long"), column(2, "v", name)]
    )
    files, written = [], []
    for transform in transforms:
        table.partition_by((transform, "v"))
        apply = parse_transform(transform).transform(IcebergType.model_validate(name))
        partitions = {}
        for value in [*chance.sample(values, min(len(values), 18)), None] * 2:
            part = None if value is None else apply(value)
            partitions.setdefault((repr(part), chance.random() < 0.5), (part, []))[1].append(value)
        for (_, metrics), (part, held) in partitions.items():
            first = sum(map(len, written))
            rows = pa.table({"id": range(first, first + len(held)), "v": pa.array(held, arrow)})
            options = {"row_group_size": 2, "store_decimal_as_integer": chance.random() < 0.5}
            files.append(table.data(rows, [part], metrics=metrics, **options))
            written.append(rows)
    table.commit(*files)
    table.attach(module_db, f"iceberg.{tmp_name}")
    copies.write_heap(module_db, f"heap.{tmp_name}", pa.concat_tables(written))

    spelled = "format('%L::%s', v, pg_typeof(v))"
    constants = module_db.column(f"SELECT DISTINCT {spelled} FROM heap.{tmp_name} ORDER BY 1")
    for _ in range(70):
        where = predicate(chance, name, constants).replace("{t}", tmp_name)
        query = f"SELECT id FROM {tmp_name} WHERE {where}"
        module_db.same(query, sources=["iceberg"], plan="any", pushdowns=["on"])
    for constant in chance.sample(constants, 2):
        query = f"SELECT id FROM iceberg.{tmp_name} WHERE v = {constant} OR v IS NULL"
        assert files_read(module_db, query) < len(files)
    if name not in ("boolean", "binary", "uuid"):
        summary = f"SELECT count(*), count(v), min(v), max(v) FROM {tmp_name}"
        module_db.same(summary, sources=["iceberg"], plan="any")


@pytest.mark.parametrize(
    ("partition", "where", "files"),
    [
        ("id", "id IN (3, 5, 99)", 2),
        ("id", "id > 21.5", 2),
        ("bucket[4](id)", "id = 7", 1),
        ("truncate[10](id)", "id BETWEEN 10 AND 19", 1),
        ("truncate[2](s)", "s LIKE 'n1%'", 1),
        ("year(at)", "at >= '1971-01-01Z'", 1),
        ("month(at)", "at BETWEEN '1970-03-01Z' AND '1970-04-30Z'", 2),
        ("day(at)", "at IS NULL", 0),
    ],
)
def test_partitions_that_pyiceberg_wrote_prune_alone(module_db, tmp_name, partition, where, files):
    times = [datetime(1969, 12, 15, tzinfo=UTC) + timedelta(days=30 * n) for n in range(24)]
    rows = pa.table({"id": range(24), "s": [f"n{n:02}" for n in range(24)], "at": times})
    no_metrics = {"write.metadata.metrics.default": "none"}
    module_db.table(
        tmp_name, rows, sources=["iceberg"], partition_by=[partition], properties=no_metrics
    )
    module_db.same(f"SELECT * FROM {tmp_name} WHERE {where}")
    assert files_read(module_db, f"SELECT * FROM iceberg.{tmp_name} WHERE {where}") == files


def test_partitions_of_old_writers_before_1970(module_db, tmp_name):
    """They rounded towards 1970, so day 0 may hold the last hours of 1969."""
    table = Table(f"{module_db.directory}/{tmp_name}", [column(1, "at", "timestamp")])
    table.partition_by(("day", "at"))
    rows = pa.table({"at": pa.array([-HOUR], pa.timestamp("us"))})
    table.commit(table.data(rows, [0], metrics=False))
    table.attach(module_db, tmp_name)
    assert module_db.value(f"SELECT count(*) FROM {tmp_name} WHERE at < '1970-01-01'") == 1
