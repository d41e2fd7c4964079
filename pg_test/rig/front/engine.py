"""Runs one request's statement in chdb, as a server would."""

import os
import re
import tempfile
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import chdb

# A server sends nothing, not even the status, until this much is ready or the query has ended.
_BUFFER_BYTES = 1 << 20

_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`(?:\\.|[^`\\])*`""", re.S)
_COMMENTS = r"(?:\s|/\*.*?\*/|--[^\n]*\n)*"
_RETURNS_ROWS = re.compile(
    _COMMENTS + r"(?:\(|(?:SELECT|WITH|FROM|SHOW|DESC|DESCRIBE|EXISTS|EXPLAIN)\b)", re.I | re.S
)
_FORMAT_CLAUSE = re.compile(r"\bFORMAT\s+(\w+)(?=\s+SETTINGS\s|\s*$)", re.I)
_INSERT_WITH_DATA = re.compile(
    rb"\s*(INSERT\s(?:(?!\bSELECT\b|\bVALUES\b).)*?)\bFORMAT\s+(\w+)[ \t]*\r?\n?", re.I | re.S
)
_NAMES_PROCESSES = re.compile(r"^\s*KILL\s|\bsystem\.processes\b", re.I)


class QueryError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        code = re.search(r"Code: (\d+)", message)
        self.code = int(code[1]) if code else 1001
        self.message = message[code.start() :] if code else f"Code: 1001. DB::Exception: {message}"
        if "(version " not in message:
            self.message += f" (version {chdb.engine_version} (official build))"


@dataclass(frozen=True)
class ExternalTable:
    """A file that comes with a request, and is a temporary table while it runs."""

    name: str
    structure: str
    format: str
    data: bytes


@dataclass
class Request:
    text: bytes
    query_id: str
    readonly: int
    default_format: str
    settings: dict[str, str] = field(default_factory=dict)
    tables: list[ExternalTable] = field(default_factory=list)


def _literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _blank_quoted(sql: str) -> str:
    return _QUOTED.sub(lambda quoted: "?" * len(quoted[0]), sql)


def _insert(connection: Any, statement: str, data_format: str, data: bytes) -> None:
    """Through a file, since chdb's own inserter does not report rows that the table rejects."""
    with tempfile.NamedTemporaryFile(dir=".") as file:
        file.write(data)
        file.flush()
        connection.query(f"{statement} FROM INFILE {_literal(file.name)} FORMAT {data_format}")


def _load(connection: Any, table: ExternalTable) -> None:
    connection.query(f"CREATE TEMPORARY TABLE `{table.name}` ({table.structure}) ENGINE = Memory")
    _insert(connection, f"INSERT INTO `{table.name}`", table.format, table.data)


class Engine:
    def __init__(self, path: str) -> None:
        self._path = path
        # The engine shuts down when its last connection closes.
        self._keeper = chdb.connect(path)

    def run(self, request: Request) -> Generator[bytes, None, None]:
        """Yields the result in pieces; closing the generator early cancels the query."""
        try:
            with closing(chdb.connect(self._path)) as connection:
                for table in request.tables:
                    _load(connection, table)
                # chdb refuses a query id, so the log comment carries it.
                connection.query(
                    f"SET log_comment = {_literal(request.query_id)}, implicit_select = 0,"
                    f" readonly = {request.readonly}"
                )
                for name, value in request.settings.items():
                    connection.query(f"SET `{name.replace('`', '``')}` = {_literal(value)}")
                yield from self._statement(connection, request)
        except (RuntimeError, chdb.ChdbError, UnicodeDecodeError) as error:
            raise QueryError(str(error)) from None

    def _statement(self, connection: Any, request: Request) -> Generator[bytes, None, None]:
        if insert := _INSERT_WITH_DATA.match(request.text):
            _insert(
                connection, insert[1].decode(), insert[2].decode(), request.text[insert.end() :]
            )
            return
        sql = request.text.decode().rstrip("; \t\r\n")
        if _NAMES_PROCESSES.search(sql):
            sql = re.sub(r"\bquery_id\b", "Settings['log_comment']", sql)
        if _RETURNS_ROWS.match(sql):
            yield from self._stream(connection, sql, request)
        else:
            yield connection.query(sql, request.default_format).bytes()

    def _stream(self, connection: Any, sql: str, request: Request) -> Generator[bytes, None, None]:
        """chdb's own streaming restarts the format at each block. Its output to a pipe does not."""
        reading, writing = os.pipe()
        outfile = f"\nINTO OUTFILE '/proc/self/fd/{writing}' APPEND "
        if clause := _FORMAT_CLAUSE.search(_blank_quoted(sql)):
            sql = sql[: clause.start()] + outfile + sql[clause.start() :]
        else:
            sql += f"{outfile}FORMAT {request.default_format}"
        failures: list[Exception] = []

        def produce() -> None:
            try:
                connection.query(sql)
            except Exception as error:
                failures.append(error)
            finally:
                os.close(writing)

        threading.Thread(target=produce, daemon=True).start()
        with open(reading, "rb") as pipe:
            try:
                while len(piece := pipe.read(_BUFFER_BYTES)) == _BUFFER_BYTES:
                    yield piece
            except GeneratorExit:
                self._kill(request.query_id)
                while pipe.read(_BUFFER_BYTES):
                    pass
                raise
        # chdb finishes the format even after a failure, so the last piece would look complete.
        if failures:
            raise failures[0]
        yield piece

    def _kill(self, query_id: str) -> None:
        # It is an error if the query has ended meanwhile.
        with closing(chdb.connect(self._path)) as connection, suppress(chdb.ChdbError):
            connection.query(f"KILL QUERY WHERE Settings['log_comment'] = {_literal(query_id)}")
