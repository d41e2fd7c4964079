"""The ClickHouse that tests use: the release that CLICKHOUSE names, or WEIR_CLICKHOUSE_URL."""

import os
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass

from rig import clickhouse_server
from rig.daemon import Daemon, answers
from rig.home import HOME, LOOPBACK, RigError, choose_ports, saved_ports

DEFAULT_RELEASE = "25.8"
RELEASES = (*clickhouse_server.WHEELS, "26")
RELEASE = os.environ.get("CLICKHOUSE", DEFAULT_RELEASE)
if RELEASE not in RELEASES:
    raise SystemExit(f"CLICKHOUSE must be one of {', '.join(RELEASES)}")
IS_SERVER = RELEASE in clickhouse_server.WHEELS
"""If not, it is the embedded engine behind `rig.front`."""

DAEMON = Daemon(HOME / f"clickhouse-{RELEASE}")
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
"""Each has every grant. With readonly=1 no setting may be changed; with readonly=2 any may."""


def own_url(scheme: str = "http") -> str:
    return f"{scheme}://{LOOPBACK}:{saved_ports(DAEMON.directory)[scheme]}"


def url() -> str:
    return os.environ.get("WEIR_CLICKHOUSE_URL") or own_url()


def query(sql: str, data: bytes | None = None, at: str | None = None, **settings: str) -> bytes:
    """Runs one statement as `default`. `data` is the rows of an INSERT … FORMAT."""
    parameters = settings if data is None else settings | {"query": sql}
    address = f"{(at or url()).rstrip('/')}/?{urllib.parse.urlencode(parameters)}"
    try:
        with urllib.request.urlopen(address, sql.encode() if data is None else data) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        raise RigError(error.read().decode(errors="replace")) from None


def users_config(settings: Mapping[str, object]) -> clickhouse_server.Config:
    def entry(name: str, user: User) -> clickhouse_server.Config:
        return {
            "password": user.password,
            "profile": name,
            "networks": {"ip": LOOPBACK},
            "access_management": 1,
            "named_collection_control": 1,
        }

    return {
        "profiles": {name: {"readonly": user.readonly, **settings} for name, user in USERS.items()},
        "users": {name: entry(name, user) for name, user in USERS.items()},
    }


def down() -> None:
    for directory in HOME.glob("clickhouse*/"):
        Daemon(directory).stop()


def up() -> None:
    if DAEMON.pid():
        return
    choose_ports(DAEMON.directory, clickhouse_server.PORTS)
    if not CA_CERTIFICATE.exists():
        import trustme

        authority = trustme.CA()
        server = authority.issue_cert(LOOPBACK, "localhost")
        server.private_key_and_cert_chain_pem.write_to_path(SERVER_CERTIFICATE)
        authority.cert_pem.write_to_path(CA_CERTIFICATE)
    if not IS_SERVER:
        front = [sys.executable, "-m", "rig.front.server"]
        DAEMON.start(front, ready=lambda: answers(f"{own_url()}/ping"))
    else:
        clickhouse_server.start(DAEMON, RELEASE, SERVER_CERTIFICATE, users_config({}), {})
