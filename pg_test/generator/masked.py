"""Reads and writes over masked tables, each with the verdict that the manual's table gives it.

The verdict comes from how a statement is put together here, and never from Weir.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from generator.choices import Choices

MASKS = {
    "n": "none",
    "customer": "hash",
    "code": "hash",
    "email": "redact",
    "score": "null",
    "phone": "partial",
    "born": "truncate",
}
TYPES = {"n": "int", "customer": "int", "score": "int", "born": "date"}
"""The other columns are text."""
TABLES = ("people", "visits")
READABLE = ("iceberg", "clickhouse", "live", "parent")
"""Foreign tables, masking views, and partitioned tables over foreign ones."""
_CONSTANTS = {"int": ["3", "7"], "text": ["'code 3'", "'****0003'"], "date": ["'1983-06-01'"]}


@dataclass(frozen=True)
class Piece:
    """SQL in which `<3>` is the hash of a value that a role with raw values would write as 3."""

    sql: str
    readable: bool = True
    """A read may have it."""
    exact: bool = True
    """Raw values would give the same."""
    changeable: bool = True
    """An UPDATE or DELETE may have it."""


def _all(sql: str, *pieces: Piece) -> Piece:
    return Piece(
        sql,
        all(piece.readable for piece in pieces),
        all(piece.exact for piece in pieces),
        all(piece.changeable for piece in pieces),
    )


@dataclass(frozen=True)
class Statement:
    sql: str
    is_refused: bool
    written: str | None = None
    """The table to compare afterwards. A read has none."""
    is_exact: bool = False
    """Whether it must do what it would with raw values, rather than with a masked copy."""


class Builder:
    def __init__(self, choices: Choices) -> None:
        self.choose = choices

    def statement(self) -> Statement:
        kinds: list[Callable[[], Statement]] = [self._read, self._read, self._change, self._store]
        return self.choose.pick(kinds)()

    def _column(self) -> str:
        return self.choose.pick([*MASKS, "n", "customer", "customer"])

    def _source(self, alias: str) -> str:
        """One of the tables, behind layers that pass its columns on as they are."""
        sql = f"{self.choose.pick(READABLE)}.{self.choose.pick(TABLES)}"
        while self.choose.maybe(0.35):
            layers = [
                "(SELECT * FROM {} s)",
                "(SELECT *, email LIKE 'a%' AS unused FROM {} s OFFSET 0)",
                "(WITH w AS MATERIALIZED (SELECT * FROM {} s) TABLE w)",
                "(SELECT * FROM {0} s WHERE id < 9 UNION ALL SELECT * FROM {0} s WHERE id >= 9)",
                "(SELECT l.* FROM {} s, LATERAL (SELECT s.*) l)",
                "(SELECT * FROM {} s JOIN public.ids USING (id))",
            ]
            columns = ", ".join(["id", *MASKS])
            sql = f"(SELECT {columns} FROM {self.choose.pick(layers).format(sql)} s)"
        return f"{sql} {alias}"

    def _test(self, alias: str) -> Piece:
        """A condition on one table."""
        column = self._column()
        mask, name = MASKS[column], f"{alias}.{column}"
        is_raw, is_part = mask == "none", mask in ("partial", "truncate")
        constant = self.choose.pick(_CONSTANTS[TYPES.get(column, "text")])
        any_other = Piece("", is_raw or is_part, is_raw, is_raw)
        match self.choose.below(6):
            case 0:
                sql = f"{name} IS {self.choose.pick(['', 'NOT '])}NULL"
                return Piece(sql, True, is_raw or mask == "hash", is_raw)
            case 1 | 2 if mask == "hash":
                forms = [
                    "{} = <{}>",
                    "{} <> <{}>",
                    "{0} IN (<{1}>, NULL)",
                    "{} = ANY (ARRAY[<{}>])",
                ]
                return Piece(self.choose.pick(forms).format(name, constant), changeable=False)
            case 3:
                return replace(any_other, sql=f"length({name}::text) > 1")
            case 4 if TYPES.get(column) == "int":
                return replace(any_other, sql=f"{name} IN (SELECT id FROM public.ids)")
            case _:
                operator = self.choose.pick(["=", "<", "IS DISTINCT FROM"])
                return replace(any_other, sql=f"{name} {operator} {constant}")

    def _link(self) -> tuple[str, str, Piece]:
        """Two columns of one type, and the verdict on comparing them."""
        one = self._column()
        others = [other for other in MASKS if TYPES.get(other) == TYPES.get(one)]
        other = self.choose.pick(others) if self.choose.maybe(0.25) else one
        masks = {MASKS[one], MASKS[other]}
        is_exact = masks in ({"none"}, {"hash"})
        is_readable = is_exact or masks <= {"none", "partial", "truncate"}
        return one, other, Piece("", is_readable, is_exact, is_exact)

    def _condition(self, alias: str, depth: int = 0) -> Piece:
        with self.choose.part("condition"):
            match self.choose.below(5 if depth < 2 else 1):
                case 1:
                    one, other = self._condition(alias, depth + 1), self._test(alias)
                    word = self.choose.pick(["AND", "OR", "AND NOT"])
                    return _all(f"({one.sql} {word} ({other.sql}))", one, other)
                case 2 | 3:
                    inner = f"{alias}{depth}"
                    left, right, link = self._link()
                    where = self._test(inner) if self.choose.maybe(0.4) else Piece("true")
                    forms = [
                        "{a} IN (SELECT {b} FROM {t} WHERE {w})",
                        "{a} NOT IN (SELECT {b} FROM {t} WHERE {w})",
                        "{a} = ANY (ARRAY(SELECT {b} FROM {t} WHERE {w}))",
                        "NOT EXISTS (SELECT FROM {t} WHERE {b} = {a} AND {w})",
                    ]
                    sql = self.choose.pick(forms).format(
                        a=f"{alias}.{left}",
                        b=f"{inner}.{right}",
                        t=self._source(inner),
                        w=where.sql,
                    )
                    return _all(sql, link, where)
                case 4:
                    shaped = self._shaped("g")
                    return replace(shaped, sql=f"{alias}.id IN ({shaped.sql})")
                case _:
                    return self._test(alias)

    def _shaped(self, alias: str) -> Piece:
        """Ids that are picked by grouping or ranking on a column."""
        column = self._column()
        forms = [
            "SELECT min(id) FROM {t} GROUP BY {c}",
            "SELECT DISTINCT ON ({c}) id FROM {t} ORDER BY {c}, id",
            "SELECT min(id) OVER (PARTITION BY {c}) FROM {t}",
            "SELECT id FROM {t} ORDER BY {c}, id LIMIT 5",
        ]
        form = self.choose.pick(forms)
        is_exact = MASKS[column] == "none" or MASKS[column] == "hash" and "LIMIT" not in form
        sql = form.format(t=self._source(alias), c=f"{alias}.{column}")
        return Piece(f"/* shaped */ {sql}" if not is_exact else sql, True, is_exact, is_exact)

    def _rows(self) -> Piece:
        """A FROM and a WHERE clause, with the table `a`."""
        sql, pieces = self._source("a"), []
        if self.choose.maybe(0.3):
            left, right, link = self._link()
            kind = self.choose.pick(["JOIN", "LEFT JOIN"])
            sql += f" {kind} {self._source('b')} ON a.{left} = b.{right}"
            pieces.append(link)
        where = self._condition("a") if self.choose.maybe(0.7) else Piece("true")
        return _all(f"FROM {sql} WHERE {where.sql}", where, *pieces)

    def _value(self, alias: str) -> Piece:
        """A text."""
        column = self._column()
        forms = ["{}::text", "upper({}::text)", "coalesce({}::text, 'none')"]
        is_raw = MASKS[column] == "none"
        return Piece(self.choose.pick(forms).format(f"{alias}.{column}"), exact=is_raw)

    def _read(self) -> Statement:
        rows, value, test = self._rows(), self._value("a"), self._test("a")
        left, right, link = self._link()
        operation = self.choose.pick(["INTERSECT", "EXCEPT"])
        read = self.choose.pick(
            [
                _all(f"SELECT a.id, {value.sql} {rows.sql}", rows),
                _all(f"SELECT a.* {rows.sql} ORDER BY a.{left}, a.id LIMIT 7", rows),
                _all(f"SELECT a.{left}, count(*), max({value.sql}) {rows.sql} GROUP BY 1", rows),
                _all(f"SELECT count(*) FILTER (WHERE {test.sql}) {rows.sql}", rows, test),
                _all(f"SELECT sum(CASE WHEN {test.sql} THEN a.n END) {rows.sql}", rows, test),
                _all(
                    f"SELECT a.{left} {rows.sql} {operation}"
                    f" SELECT z.{right} FROM {self._source('z')} WHERE id > 9",
                    rows,
                    link,
                ),
            ]
        )
        return Statement(read.sql, not read.readable)

    def _change(self) -> Statement:
        table = self.choose.pick(["iceberg.people", "parent.visits", "public.notes"])
        left, right, link = self._link()
        if table == "public.notes":
            where, source = self._condition("a"), self._source("a")
            where = replace(where, sql=f"a.id = t.id AND {where.sql}")
            value = self._value("a")
        else:
            where, source = self._condition("t"), self._source("a")
            where = _all(f"t.{left} = a.{right} AND a.id < 12 AND {where.sql}", where, link)
            value = self._value("t")
        value = value if self.choose.maybe(0.5) else Piece("'x'")
        if self.choose.maybe(0.5):
            sql = f"DELETE FROM {table} t USING {source} WHERE {where.sql}"
            return Statement(sql, not where.changeable, table, True)
        sql = f"UPDATE {table} t SET n = length({value.sql}) FROM {source} WHERE {where.sql}"
        return Statement(sql, not (where.changeable and value.exact), table, True)

    def _store(self) -> Statement:
        rows, value = self._rows(), self._value("a")
        query = self.choose.pick(
            [
                replace(value, sql=f"SELECT a.id, length({value.sql}) {rows.sql}"),
                replace(value, sql=f"SELECT 0, length(max({value.sql})) {rows.sql}"),
                Piece(f"SELECT count(DISTINCT a.customer), count(a.code) {rows.sql}"),
            ]
        )
        table, start = self.choose.pick(
            [
                ("public.notes", "INSERT INTO public.notes"),
                ("iceberg.people", "INSERT INTO iceberg.people (id, n)"),
                ("made", "CREATE TEMP TABLE made (id, n) AS"),
            ]
        )
        is_refused = not (rows.readable and query.exact) or "/* shaped */" in rows.sql
        return Statement(f"{start} {query.sql}", is_refused, table, rows.exact)
