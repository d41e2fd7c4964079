"""HTTP servers on loopback that stand where a catalog, an object store or ClickHouse would."""

import hashlib
import hmac
import http.client
import json
import re
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal
from urllib.parse import parse_qsl, quote, urlsplit

import trustme

from rig import clickhouse as engine
from rig import seaweed
from rig.front.body import read_body
from rig.home import LOOPBACK


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self) -> str:
        return urlsplit(self.target).path

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    sent: Literal["all", "half", "nothing"] = "all"
    """`half` is the head and half of the body."""
    then: Literal["go on", "close", "reset", "stall"] = "go on"
    """A stall lasts until the client closes the connection."""

    @classmethod
    def of(cls, value: object, status: int = 200) -> "Response":
        return cls(status, json.dumps(value).encode(), {"Content-Type": "application/json"})

    @classmethod
    def refusal(cls, status: int, kind: str, message: str = "no") -> "Response":
        return cls.of({"error": {"code": status, "type": kind, "message": message}}, status)

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class Front:
    url: str
    answer: Callable[[Request], Response]
    requests: list[Request] = field(default_factory=list)
    stalled: set[socket.socket] = field(default_factory=set)


def certified_by(authority: trustme.CA) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(LOOPBACK).configure_cert(tls)
    return tls


@contextmanager
def serving(
    answer: Callable[[Request], Response], tls: ssl.SSLContext | None = None
) -> Iterator[Front]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            request = Request(self.command, self.path, self.headers, read_body(self))
            front.requests.append(request)
            response = front.answer(request)
            # The client may have given up.
            with suppress(OSError):
                if response.sent != "nothing":
                    self.send(response)
                if response.then != "go on":
                    self.break_off(response)

        def send(self, response: Response) -> None:
            body = response.body
            self.send_response(response.status)
            for name, value in ({"Content-Length": str(len(body))} | response.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if response.sent == "all" else body[: len(body) // 2])

        def break_off(self, response: Response) -> None:
            self.close_connection = True
            if response.then == "reset":
                at_once = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
                self.rfile.close()
                self.connection.close()
            elif response.then == "stall":
                front.stalled.add(self.connection)
                try:
                    self.connection.recv(1)
                finally:
                    front.stalled.remove(self.connection)

        do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server((LOOPBACK, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        front = Front(f"http{'s' if tls else ''}://{LOOPBACK}:{server.server_port}", answer)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield front
        finally:
            server.shutdown()


def catalog(request: Request) -> Response:
    """The real catalog's answer to the request, without its credentials."""
    with closing(http.client.HTTPConnection(urlsplit(seaweed.rest_uri()).netloc)) as connection:
        connection.request(request.method, request.target, request.body)
        response = connection.getresponse()
        return Response(response.status, response.read(), {"Content-Type": "application/json"})


def store(request: Request) -> Response:
    """The real store's answer to the request, whose signature still holds."""
    with closing(http.client.HTTPConnection(urlsplit(seaweed.s3_endpoint()).netloc)) as connection:
        connection.request(request.method, request.target, request.body, dict(request.headers))
        response = connection.getresponse()
        kept = ("ETag", "Last-Modified", "Content-Range")
        headers = {name: response.headers[name] for name in kept if name in response.headers}
        return Response(response.status, response.read(), headers)


def clickhouse(request: Request) -> Response:
    """The real ClickHouse's answer to the request."""
    kept = ("x-", "content-type")
    headers = {k: value for k, value in request.headers.items() if k.lower().startswith(kept)}
    with closing(http.client.HTTPConnection(urlsplit(engine.url()).netloc)) as connection:
        connection.request(request.method, request.target, request.body, headers)
        response = connection.getresponse()
        try:
            return Response(response.status, response.read())
        except http.client.IncompleteRead as cut:
            length = {"Content-Length": str(len(cut.partial) + 1)}
            return Response(response.status, cut.partial, length, then="close")


def download(request: Request, content: bytes) -> Response:
    """An object, or the part of it that was asked for, as S3, GCS and Azure all send it."""
    headers = {
        "ETag": f'"{hashlib.sha256(content).hexdigest()}"',
        "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT",
    }
    if request.headers["If-None-Match"] == headers["ETag"]:
        return Response(304, headers=headers)
    if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return Response(200, content, headers)
    first, last = int(asked[1]), min(int(asked[2]), len(content) - 1)
    headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
    return Response(206, content[first : last + 1], headers)


def signer(request: Request, secret: str) -> str | None:
    """`key/date/region/service`, if the request has a right AWS Signature Version 4."""
    pattern = r"AWS4-HMAC-SHA256 Credential=(\S+), SignedHeaders=(\S+), Signature=(\S+)"
    if not (signed := re.fullmatch(pattern, request.headers.get("Authorization", ""))):
        return None
    credential, names, signature = signed.groups()
    is_right = _signature(request, secret, credential.split("/")[1:], names) == signature
    return credential.removesuffix("/aws4_request") if is_right else None


def signed_anew(request: Request) -> Request:
    """A signed request to a store, with the rig's keys in place of its own, and no encryption."""
    headers = Message()
    for name, value in request.headers.items():
        if not re.match("authorization|x-amz-security-token|x-amz-server-side", name.lower()):
            headers[name] = value
    request = replace(request, headers=headers)
    scope = [headers["X-Amz-Date"][:8], seaweed.REGION, "s3", "aws4_request"]
    names = "host;x-amz-content-sha256;x-amz-date"
    headers["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={'/'.join([seaweed.KEY, *scope])}, SignedHeaders={names},"
        f" Signature={_signature(request, seaweed.SECRET, scope, names)}"
    )
    return request


def _signature(request: Request, secret: str, scope: list[str], names: str) -> str:
    pairs = sorted((quote(name, ""), quote(value, "")) for name, value in request.query.items())
    canonical = [
        request.method,
        request.path if scope[2] == "s3" else quote(request.path),
        "&".join(map("=".join, pairs)),
        "".join(f"{name}:{request.headers[name].strip()}\n" for name in names.split(";")),
        names,
        hashlib.sha256(request.body).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], "/".join(scope), digest])
    key = f"AWS4{secret}".encode()
    for part in [*scope, text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()
