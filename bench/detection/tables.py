"""Builds the evaluation tables of tables.txt and tuning.txt, the same each time, and messy."""

import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from faker import Faker

from bench.detection import tuning_values
from bench.detection.values import KINDS, Make

Kinds = dict[str, tuple[str, Make]]

STYLES: list[Callable[[list[str]], str]] = [
    "_".join,
    "_".join,
    lambda words: "_".join(words).upper(),
    lambda words: words[0] + "".join(word.title() for word in words[1:]),
    lambda words: " ".join(word.title() for word in words),
    "".join,
]


@dataclass(frozen=True)
class Labelled:
    name: str
    data: pa.Table
    labels: list[str]

    def blanked(self) -> "Labelled":
        headers = [f"c{number}" for number in range(len(self.labels))]
        return Labelled(self.name, self.data.rename_columns(headers), self.labels)


def _spoil(values: list[object], chance: random.Random) -> list[object]:
    """Adds the NULLs, placeholders, stray spaces and capitals of real tables."""
    missing = chance.choice([0, 0, 0, 0.02, 0.1, 0.5])
    untidy = chance.choice([0, 0, 0.05])

    def spoil(value: object) -> object:
        if chance.random() < missing:
            return None
        if isinstance(value, str) and chance.random() < untidy:
            return chance.choice(["", "N/A", "tbd", "???", f" {value} ", value.upper(), value[:-2]])
        return value

    return [spoil(value) for value in values]


def _build(line: list[str], kinds: Kinds) -> Labelled:
    name, locale, *columns = line
    faker = Faker(locale)
    faker.seed_instance(name)
    chance = random.Random(name)
    has_rare = any("rare_" in column for column in columns)
    rows = 1000 if has_rare else chance.choice([30, 200, 500, 1000])
    style = chance.choice(STYLES)
    data, labels = {}, []
    for column in columns:
        header, kind = column.removesuffix("!").split(":")
        label, make = kinds[kind]
        data[style(header.split("_"))] = _spoil([make(faker, row) for row in range(rows)], chance)
        labels.append("none" if column.endswith("!") else label)
    return Labelled(name, pa.table(data), labels)


def _lines(file: str) -> list[list[str]]:
    lines = Path(__file__).with_name(file).read_text().splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]


def half(held_out: bool) -> Iterator[Labelled]:
    """A checksum of its name, and so nobody's choice, puts each table of tables.txt in one half."""
    for line in _lines("tables.txt"):
        if zlib.crc32(line[0].encode()) % 2 == held_out:
            yield _build(line, KINDS)


def tuning_only() -> Iterator[Labelled]:
    classes = {**tuning_values.PERSONAL, "none": tuning_values.IMPERSONAL}
    own = {kind: (label, make) for label, kinds in classes.items() for kind, make in kinds.items()}
    return (_build(line, KINDS | own) for line in _lines("tuning.txt"))


def wide(columns: int, rows: int) -> pa.Table:
    """Columns of every kind in turn. The rows repeat after a while, to be quick to make."""
    faker = Faker("en_US")
    faker.seed_instance(0)
    kinds = [make for kind, (_, make) in KINDS.items() if kind not in _LOCAL_KINDS]
    distinct = min(rows, 2000)
    data = {
        f"c{number}": [kinds[number % len(kinds)](faker, row) for row in range(distinct)]
        for number in range(columns)
    }
    return pa.concat_tables([pa.table(data)] * (rows // distinct))


_LOCAL_KINDS = {"nif", "cpf", "curp", "pesel", "aadhaar_id", "rut"}
