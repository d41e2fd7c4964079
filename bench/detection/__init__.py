"""Measures `weir.scan`: precision and recall on synthetic, model-labelled tables, and its speed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from bench.detection import tables
from bench.detection.tables import Labelled
from bench.detection.values import PERSONAL
from rig import copies
from rig.database import Database
from rig.session import identifier


@dataclass(frozen=True)
class Judged:
    column: str
    label: str
    proposed: str
    evidence: str


def _load(db: Database, number: int, name: str, data: pa.Table, files: int = 1) -> str:
    """Catalogs are strict about names, so the table gets its own only in Postgres."""
    copies.write_iceberg(db.catalog, (db.name, f"t{number}"), data, files)
    db.import_table("iceberg", f"t{number}", approve=False)
    db.run(f"ALTER FOREIGN TABLE iceberg.t{number} RENAME TO {identifier(name)}")
    return identifier("iceberg", name)


def judge(labelled: Sequence[Labelled]) -> list[Judged]:
    """Scans the tables twice, so that each is seen with all the others' findings in view."""
    judged = []
    with Database() as db:
        names = [_load(db, number, t.name, t.data) for number, t in enumerate(labelled)]
        scan = "SELECT column_name, class, evidence FROM weir.scan($1::regclass)"
        for name in names:
            db.run(scan, [name])
        for name, table in zip(names, labelled, strict=True):
            found = {column: rest for column, *rest in db.rows(scan, [name])}
            for column, label in zip(table.data.column_names, table.labels, strict=True):
                judged.append(Judged(f"{table.name}.{column}", label, *found[column]))
    return judged


def scores(right: int, proposed: int, labelled: int) -> tuple[float, float, float]:
    """Precision, recall and F1."""
    return (
        right / max(proposed, 1),
        right / max(labelled, 1),
        2 * right / (proposed + labelled or 1),
    )


def tally(judged: Sequence[Judged], classes: Sequence[str], exact: bool = True) -> tuple[int, ...]:
    """Columns right, proposed and labelled. If not `exact`, any of `classes` is right."""
    proposed = [j for j in judged if j.proposed in classes]
    right = [j for j in proposed if (j.label == j.proposed if exact else j.label in classes)]
    return len(right), len(proposed), sum(j.label in classes for j in judged)


def _report(title: str, real: Sequence[Judged], blanked: Sequence[Judged]) -> None:
    print(f"\n{title}: {len(real)} columns")
    print(f"{'':26}{'real headers':>24}{'blanked headers':>24}")
    print(f"{'class':18}{'columns':>8}" + f"{'prec.':>10}{'recall':>7}{'F1':>7}" * 2)
    lines = [(name, [name], True) for name in PERSONAL]
    lines += [
        ("all, exact class", list(PERSONAL), True),
        ("personal or not", list(PERSONAL), False),
    ]
    for name, classes, exact in lines:
        counts = [tally(judged, classes, exact) for judged in (real, blanked)]
        cells = ("{:10.2f}{:7.2f}{:7.2f}".format(*scores(*count)) for count in counts)
        print(f"{name:18}{counts[0][2]:8}{''.join(cells)}")


def accuracy(held_out: bool) -> None:
    """Lists the mistakes of the tuning tables only, so that the others stay unseen."""
    sets = {"Held-out half" if held_out else "Tuning half": tables.half(held_out)}
    if not held_out:
        sets["Further tuning tables"] = tables.tuning_only()
    for title, made in sets.items():
        labelled = list(made)
        real, blanked = judge(labelled), judge([table.blanked() for table in labelled])
        if not held_out:
            _list_mistakes(real, blanked)
        _report(f"{title}, {len(labelled)} tables", real, blanked)


def _list_mistakes(real: Sequence[Judged], blanked: Sequence[Judged]) -> None:
    for named, blank in zip(real, blanked, strict=True):
        for headers, j in (("real", named), ("blanked", blank)):
            if j.label != j.proposed:
                print(f"{headers:8}{named.column}: {j.label}, not {j.proposed} ({j.evidence})")


def speed(rows: int) -> None:
    with Database() as db:
        name = _load(db, 0, "wide", tables.wide(100, rows), files=4)
        seconds = []
        for _ in range(3):
            with db.session() as fresh:
                start = time.perf_counter()
                fresh.run("SELECT FROM weir.scan($1::regclass)", [name])
                seconds.append(time.perf_counter() - start)
        print(f"100 columns, {rows} rows, in a new session: {min(seconds):.2f} s")
