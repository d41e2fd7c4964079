"""The HTTP side: requests, users, and errors before and after the status line."""

import base64
import email
import secrets
import ssl
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from rig.clickhouse import DAEMON, SERVER_CERTIFICATE, USERS
from rig.front.body import read_body
from rig.front.engine import Engine, ExternalTable, QueryError, Request
from rig.home import LOOPBACK, saved_ports

_STATUS_OF_CODE = {6: 400, 27: 400, 53: 400, 62: 400, 497: 403, 516: 403}
_STATUS_OF_CODE |= dict.fromkeys((46, 47, 50, 60, 73, 81, 115), 404)
_NOT_SETTINGS = {"query", "query_id", "user", "password", "default_format"}
_NOT_SETTINGS |= {"wait_end_of_query", "buffer_size", "quota_key"}
_MAX_FIELD_BYTES = 128 << 10


def _read_form(content_type: str, body: bytes, fields: dict[str, str]) -> list[ExternalTable]:
    """Adds the form's fields to `fields`, and gives its files."""
    tables = []
    for part in email.message_from_bytes(
        f"Content-Type: {content_type}\r\n\r\n".encode() + body
    ).walk():
        if not isinstance(value := part.get_payload(decode=True), bytes):
            continue
        name = str(part.get_param("name", header="Content-Disposition"))
        if part.get_filename():
            layout = fields.pop(f"{name}_structure"), fields.pop(f"{name}_format", "TabSeparated")
            tables.append(ExternalTable(name, *layout, value))
        elif len(value) > _MAX_FIELD_BYTES:
            raise QueryError("Code: 1000. DB::Exception: HTML Form Exception: Field value too long")
        else:
            fields[name] = value.decode()
    return tables


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, engine: Engine) -> None:
        super().__init__((LOOPBACK, port), Handler)
        self.engine = engine


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 1 << 16

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only failures of the front itself are logged."""

    def handle(self) -> None:
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def finish(self) -> None:
        with suppress(ConnectionError, ssl.SSLError):
            super().finish()

    def do_GET(self) -> None:
        if self.path in ("/", "/ping"):
            self._send_whole(200, b"Ok.\n", {})
        else:
            self.do_POST()

    def do_POST(self) -> None:
        body = read_body(self)
        if urlsplit(self.path).path != "/":
            self._send_whole(404, f"There is no handle {self.path}\n".encode(), {})
            return
        try:
            request = self._request(body)
            with closing(self.server.engine.run(request)) as pieces:
                self._send_result(next(pieces, b""), pieces, request.query_id)
        except QueryError as error:
            headers = {"X-ClickHouse-Exception-Code": str(error.code)}
            status = _STATUS_OF_CODE.get(error.code, 500)
            self._send_whole(status, f"{error.message}\n".encode(), headers)

    def _request(self, body: bytes) -> Request:
        fields = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        tables = []
        if self.headers.get_content_type() == "multipart/form-data":
            tables, body = _read_form(self.headers["Content-Type"], body, fields), b""
        if database := self.headers.get("X-ClickHouse-Database"):
            fields["database"] = database
        request = Request(
            text=fields["query"].encode() + b"\n" + body if "query" in fields else body,
            query_id=fields.get("query_id") or str(uuid.uuid4()),
            readonly=self._authenticate(fields) or (2 if self.command == "GET" else 0),
            default_format=fields.get("default_format", "TabSeparated"),
            tables=tables,
        )
        for name, text in fields.items():
            if name not in _NOT_SETTINGS:
                request.settings[name] = text
        return request

    def _authenticate(self, fields: dict[str, str]) -> int:
        """The user's `readonly` level."""
        name = self.headers.get("X-ClickHouse-User") or fields.get("user") or "default"
        password = self.headers.get("X-ClickHouse-Key") or fields.get("password", "")
        scheme, _, credentials = self.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            name, _, password = base64.b64decode(credentials).decode().partition(":")
        if name not in USERS or USERS[name].password != password:
            raise QueryError(
                f"Code: 516. DB::Exception: {name}: Authentication failed: password is incorrect,"
                " or there is no user with such name. (AUTHENTICATION_FAILED)"
            )
        return USERS[name].readonly

    def _send_head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_whole(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self._send_head(status, headers | {"Content-Length": str(len(body))})
        self.wfile.write(body)

    def _send_result(self, first: bytes, rest: Iterator[bytes], query_id: str) -> None:
        tag = secrets.token_hex(8)
        headers = {
            "Transfer-Encoding": "chunked",
            "X-ClickHouse-Query-Id": query_id,
            "X-ClickHouse-Exception-Tag": tag,
        }
        self._send_head(200, headers)
        try:
            self._send_chunk(first)
            for piece in rest:
                self._send_chunk(piece)
        except QueryError as error:
            # Too late for a status: the message follows the data, and the last chunk never comes.
            message = f"{error.message}\n".encode()
            marker = b"\r\n__exception__\r\n"
            self._send_chunk(
                b"%s%s\r\n%s%d %s%s"
                % (marker, tag.encode(), message, len(message), tag.encode(), marker)
            )
            self.close_connection = True
            return
        self.wfile.write(b"0\r\n\r\n")

    def _send_chunk(self, data: bytes) -> None:
        if data:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def main() -> None:
    engine = Engine(str(DAEMON.directory / "data"))
    ports = saved_ports(DAEMON.directory)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(SERVER_CERTIFICATE)
    secure = Server(ports["https"], engine)
    secure.socket = context.wrap_socket(
        secure.socket, server_side=True, do_handshake_on_connect=False
    )
    threading.Thread(target=secure.serve_forever, daemon=True).start()
    Server(ports["http"], engine).serve_forever()


if __name__ == "__main__":
    main()
