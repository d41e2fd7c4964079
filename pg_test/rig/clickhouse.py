"""The ClickHouse that tests use: the rig's front, or the server at WEIR_CLICKHOUSE_URL."""

import os
import sys
import urllib.error
import urllib.parse
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

from rig.daemon import Daemon, answers
from rig.home import HOME, LOOPBACK, RigError, choose_ports, saved_ports

_FRONT = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("front/*.py"))))

DAEMON = Daemon(HOME / f"clickhouse-{zlib.crc32(_FRONT):08x}")
"""Checkouts share it while their fronts have the same code."""
CA_CERTIFICATE = DAEMON.directory / "ca.pem"
SERVER_CERTIFICATE = DAEMON.directory / "server.pem"


@dataclass(frozen=True)
class User:
    password: str
    readonly: int


USERS = {
    "default": User("", readonly=0),
    "writer": User("writer-secret", readonly=0),
    "reader": User("reader-secret", readonly=1),
    "tuner": User("tuner-secret", readonly=2),
}
"""The front's users. With readonly=1 no setting may be changed; with readonly=2 any may."""


def front_url(scheme: str = "http") -> str:
    return f"{scheme}://{LOOPBACK}:{saved_ports(DAEMON.directory)[scheme]}"


def url() -> str:
    return os.environ.get("WEIR_CLICKHOUSE_URL") or front_url()


def query(sql: str, data: bytes | None = None, **settings: str) -> bytes:
    """Runs one statement as `default`. `data` is the rows of an INSERT … FORMAT."""
    parameters = settings if data is None else settings | {"query": sql}
    address = f"{url().rstrip('/')}/?{urllib.parse.urlencode(parameters)}"
    try:
        with urllib.request.urlopen(address, sql.encode() if data is None else data) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        raise RigError(error.read().decode(errors="replace")) from None


def down() -> None:
    for directory in HOME.glob("clickhouse*/"):
        Daemon(directory).stop()


def up() -> None:
    if DAEMON.pid():
        return
    choose_ports(DAEMON.directory, ["http", "https"])
    if not CA_CERTIFICATE.exists():
        import trustme

        authority = trustme.CA()
        server = authority.issue_cert(LOOPBACK, "localhost")
        server.private_key_and_cert_chain_pem.write_to_path(SERVER_CERTIFICATE)
        authority.cert_pem.write_to_path(CA_CERTIFICATE)
    DAEMON.start(
        [sys.executable, "-m", "rig.front.server"], ready=lambda: answers(f"{front_url()}/ping")
    )
