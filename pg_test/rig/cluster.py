"""A ClickHouse cluster of two real servers, for as long as a test or a benchmark needs it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rig import clickhouse, clickhouse_server
from rig.daemon import Daemon
from rig.home import HOME, LOOPBACK, choose_ports

NAME = "pair"
"""The cluster's name. Each node is a shard."""
RELEASE = clickhouse.RELEASE if clickhouse.IS_SERVER else clickhouse.DEFAULT_RELEASE


@dataclass(frozen=True)
class Cluster:
    urls: list[str]

    def on(self, node: int, sql: str, **settings: str) -> str:
        return clickhouse.query(sql, None, self.urls[node], **settings).decode()

    def on_each(self, sql: str) -> list[str]:
        return [self.on(node, sql) for node in range(len(self.urls))]


@contextmanager
def two_nodes(**settings: object) -> Iterator[Cluster]:
    """`settings` go in each user's profile. Each node has a Keeper of its own, so it can create
    replicated tables, but no rows pass between the replicas."""
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pair-", dir=HOME)))
        daemons = [Daemon(root / name) for name in ("first", "second")]
        ports = [choose_ports(daemon.directory, clickhouse_server.PORTS) for daemon in daemons]
        shards = [{"replica": {"host": LOOPBACK, "port": each["tcp"]}} for each in ports]
        for daemon in daemons:
            cleanup.callback(daemon.stop)
            config = {
                "remote_servers": {NAME: {"shard": shards}},
                "zookeeper": {"implementation": "testkeeper"},
                "macros": {"replica": daemon.directory.name},
            }
            users = clickhouse.users_config(settings)
            clickhouse_server.start(daemon, RELEASE, clickhouse.SERVER_CERTIFICATE, users, config)
        yield Cluster([f"http://{LOOPBACK}:{each['http']}" for each in ports])
