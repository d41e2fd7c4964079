"""A real ClickHouse server, from ClickHouse's own `chdb` wheels, which export its entry point.

Run as a program, with the library and its arguments, this module is the server.
"""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from rig.daemon import Daemon, answers
from rig.home import HOME, LOOPBACK, locked, saved_ports

WHEELS = {"25.8": "chdb==3.7.1", "24.8": "chdb==3.3.0"}
"""The releases with long-term support. Later wheels hold only the embedded engine."""
PORTS = ("http", "https", "tcp", "interserver")

Config = Mapping[str, Any]
"""XML elements by name. A list repeats its element."""

_SMALL_POOLS = {
    "background_pool_size": 4,
    "background_merges_mutations_concurrency_ratio": 8,
    "background_schedule_pool_size": 8,
    "background_buffer_flush_schedule_pool_size": 1,
    "background_distributed_schedule_pool_size": 1,
    "background_message_broker_schedule_pool_size": 1,
    "background_move_pool_size": 1,
    "background_fetches_pool_size": 2,
    "background_common_pool_size": 2,
    "asynchronous_metrics_update_period_s": 600,
    "asynchronous_heavy_metrics_update_period_s": 600,
    "memory_worker_period_ms": 2000,
    "cgroups_memory_usage_observer_wait_time": 0,
}


def _library(release: str) -> Path:
    target = HOME / WHEELS[release].replace("==", "-")
    with locked("chdb"):
        if not target.exists():
            print(f"Installing ClickHouse {release} in {target}", file=sys.stderr)
            unfinished = target.with_name(f"{target.name}.installing")
            shutil.rmtree(unfinished, ignore_errors=True)
            install = ["pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--target"]
            subprocess.run(
                [sys.executable, "-m", *install, unfinished, WHEELS[release]], check=True
            )
            unfinished.rename(target)
    return next((target / "chdb").glob("_chdb*.so"))


def _xml(name: str, value: object) -> str:
    if isinstance(value, list):
        return "".join(_xml(name, each) for each in value)
    if isinstance(value, Mapping):
        return f"<{name}>\n{''.join(_xml(*entry) for entry in value.items())}</{name}>\n"
    return f"<{name}>{escape(str(value))}</{name}>\n"


def _config(directory: Path, certificate: Path) -> Config:
    ports = saved_ports(directory)
    return {
        "listen_host": LOOPBACK,
        "interserver_listen_host": LOOPBACK,
        "interserver_http_host": LOOPBACK,
        "http_port": ports["http"],
        "https_port": ports["https"],
        "tcp_port": ports["tcp"],
        "interserver_http_port": ports["interserver"],
        "openSSL": {
            "server": {
                "certificateFile": certificate,
                "privateKeyFile": certificate,
                "verificationMode": "none",
            }
        },
        "send_crash_reports": {"enabled": "false"},
        "logger": {"level": "fatal", "console": 1},
        "path": f"{directory}/data/",
        "user_directories": {
            "users_xml": {"path": "users.xml"},
            "local_directory": {"path": f"{directory}/data/access/"},
        },
        # As in the packages' own configuration. Without these, any user reads every system table.
        "access_control_improvements": {
            "select_from_system_db_requires_grant": "true",
            "select_from_information_schema_requires_grant": "true",
            "users_without_row_policies_can_read_rows": "true",
            "settings_constraints_replace_previous": "true",
        },
        "query_log": {
            "engine": "ENGINE MergeTree ORDER BY event_time TTL event_time + INTERVAL 1 HOUR",
            "flush_interval_milliseconds": 60_000,
        },
        "database_atomic_delay_before_drop_table_sec": 0,
        "mlock_executable": "false",
        "shutdown_wait_unfinished": 0,
        **_SMALL_POOLS,
    }


def start(daemon: Daemon, release: str, certificate: Path, users: Config, more: Config) -> None:
    """Starts a server on the ports that were chosen for the daemon's directory."""
    directory = daemon.directory
    (directory / "users.xml").write_text(_xml("clickhouse", users))
    config = {**_config(directory, certificate), **more}
    (directory / "config.xml").write_text(_xml("clickhouse", config))
    # Without these it forks a watchdog, and asks a cloud's metadata address for S3's keys.
    environment = ["CLICKHOUSE_WATCHDOG_ENABLE=0", "AWS_EC2_METADATA_DISABLED=true"]
    server = [sys.executable, "-m", __name__, str(_library(release)), "--config-file=config.xml"]
    ping = f"http://{LOOPBACK}:{saved_ports(directory)['http']}/ping"
    daemon.start(["env", *environment, *server], ready=lambda: answers(ping))


if __name__ == "__main__":
    main = ctypes.CDLL(sys.argv[1])["_Z25mainEntryClickHouseServeriPPc"]
    words = [b"clickhouse-server", *(word.encode() for word in sys.argv[2:])]
    sys.exit(main(len(words), (ctypes.c_char_p * (len(words) + 1))(*words, None)))
