"""Runs generated statements as a masked role, and on raw and masked heap copies."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date

from generator.choices import Choices
from generator.masked import MASKS, READABLE, TABLES, TYPES, Builder, Statement
from governed import Hash, classify
from rig.answer import Answer, difference, is_ordered
from rig.database import Database
from rig.session import literal

_COLUMNS = ", ".join(["id int", *(f"{name} {TYPES.get(name, 'text')}" for name in MASKS)])
_CLASSES = {name: f"as_{mask}" for name, mask in MASKS.items() if mask != "none"}


def _rows(step: int) -> list[tuple[object, ...]]:
    def row(id: int) -> tuple[object, ...]:
        n = id * step
        values = (n % 8, n % 11, f"code {n % 5}", f"a{n % 6}@example.com", n % 9)
        values_on = (*values, f"55{n % 3}5000{n % 4}", date(1980 + n % 6, 1 + n % 12, 2))
        return (id, *(None if (n + at) % 7 == 0 else v for at, v in enumerate(values_on)))

    return [row(id) for id in range(24)]


def _load(db: Database) -> None:
    for mask in set(MASKS.values()) - {"none"}:
        db.run("INSERT INTO weir.classes VALUES ($1, $2)", [f"as_{mask}", mask])
        db.run("SELECT weir.grant_pii('postgres', $1, NULL, 'tests', true)", [f"as_{mask}"])
    db.run("CREATE SCHEMA live; CREATE SCHEMA parent; CREATE SCHEMA seen")
    db.run("CREATE TABLE ids AS SELECT generate_series(0, 23) AS id")
    db.run("CREATE TABLE notes AS SELECT id, id AS n FROM ids")
    for table, step in zip(TABLES, (1, 5), strict=True):
        db.table(table, _COLUMNS, _rows(step), approve=False)
        db.table(f"{table}_part", _COLUMNS, _rows(step), sources=["iceberg"], approve=False)
        db.run(f"""
            CREATE TABLE live.{table}_raw AS TABLE heap.{table};
            SELECT weir.govern('live.{table}_raw', '{table}');
            CREATE TABLE parent.{table} (LIKE heap.{table}) PARTITION BY LIST (id);
            ALTER TABLE parent.{table} ATTACH PARTITION iceberg.{table}_part DEFAULT""")
        for name in ("iceberg.{}", "clickhouse.{}", "iceberg.{}_part", "live.{}_raw"):
            classify(db, name.format(table), _CLASSES)


class MaskedComparer:
    """Odd seeds run with pushdown off."""

    def __init__(self, db: Database) -> None:
        _load(db)
        self.db, self.role, self.hashed = db, db.role("masked"), Hash(db)
        self.counts: Counter[str] = Counter()
        for schema in (*READABLE, "public", "seen"):
            db.run(f"GRANT ALL ON SCHEMA {schema} TO {self.role}")
            db.run(f"GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {self.role}")
        db.run(f"SET ROLE {self.role}; SET weir.store_masked = on")
        for table in TABLES:
            db.run(f"CREATE TABLE seen.{table} AS TABLE iceberg.{table}")
        db.run("RESET ROLE; RESET weir.store_masked")
        # Each schema has copies of its own, since a statement may read one and write another.
        for copy, origin in (("raw", "heap"), ("seen", "seen")):
            for schema in READABLE:
                db.run(f"CREATE SCHEMA {copy}_{schema}")
                for table in TABLES:
                    db.run(f"CREATE TABLE {copy}_{schema}.{table} AS TABLE {origin}.{table}")

    def _hash(self, constant: str) -> str:
        if constant.isdigit():
            return literal(self.hashed.integer(int(constant)))
        return literal(self.hashed.text(constant.strip("'")))

    def _outcome(self, statement: Statement, spell: Callable[[str], str], *setup: str) -> Answer:
        with self.db.trial():
            for step in setup:
                self.db.run(step)
            answer = self.db.answer(spell(statement.sql))
            if answer.sqlstate or not statement.written:
                return answer
            self.db.run("RESET ROLE")
            columns = "*" if statement.is_exact else "id, n"
            return self.db.answer(spell(f"SELECT {columns} FROM {statement.written}"))

    def check(self, seed: int) -> str | None:
        """The report of a wrong verdict, a wrong answer or a wrong write."""
        statement = Builder(Choices(seed)).statement()
        constants, pushdown = r"<(\d+|'[^']*')>", "off" if seed % 2 else "on"

        def hashed(sql: str) -> str:
            return re.sub(constants, lambda found: self._hash(found[1]), sql)

        def on_copies(sql: str) -> str:
            copy = "raw" if statement.is_exact else "seen"
            sql = re.sub(constants, r"\1", sql) if statement.is_exact else hashed(sql)
            return re.sub(rf"\b({'|'.join(READABLE)})\.", rf"{copy}_\1.", sql)

        setup = f"SET LOCAL weir.pushdown = {pushdown}", f"SET LOCAL ROLE {self.role}"
        actual = self._outcome(statement, hashed, *setup)
        kind = "write" if statement.written else "read"
        self.counts[f"{kind}s {'refused' if statement.is_refused else 'compared'}"] += 1
        problem: str | None
        if statement.is_refused:
            is_right = actual.sqlstate == "42501" and "weir.reveal" in actual.message
            problem = None if is_right else f"not refused: {actual}"
        else:
            expected = self._outcome(statement, on_copies)
            in_order = not statement.written and is_ordered(statement.sql)
            problem = str(expected) if expected.sqlstate else difference(expected, actual, in_order)
        return (
            problem and f"-- seed {seed}, pushdown {pushdown}\n{hashed(statement.sql)};\n{problem}"
        )

    def summary(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in sorted(self.counts.items()))


@contextmanager
def comparer(timeout_seconds: int = 20) -> Iterator[MaskedComparer]:
    with Database() as db:
        db.run(f"SET statement_timeout = '{timeout_seconds}s'; SET client_min_messages = warning")
        yield MaskedComparer(db)
