"""Gives a database's server `lake` an executor, behind a front that records its statements."""

import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

import pytest

from lake.front import Front, Request, Response, serving
from rig import clickhouse, seaweed
from rig.database import Database
from rig.session import literal, options_clause


@dataclass
class Executor:
    """`profile` holds settings of the ClickHouse user."""

    front: Front
    profile: dict[str, str] = field(default_factory=dict)

    def statements(self) -> list[str]:
        """Those that have read an Iceberg table for a query, since the last call."""
        sent = [r.body.decode() for r in self.front.requests if "ArrowStream" in r.target]
        self.front.requests.clear()
        return [statement for statement in sent if "icebergS3" in statement]


@contextmanager
def executor(db: Database, bucket: str = "warehouse") -> Iterator[Executor]:
    """All that can go there does. The ClickHouse server is named `compute`."""

    if clickhouse.IS_SERVER:
        pytest.skip("an executor needs ClickHouse 26.11")

    def relay(request: Request) -> Response:
        address = f"{clickhouse.url().rstrip('/')}{request.target}&{urlencode(made.profile)}"
        headers = {"Content-Type": request.headers.get("Content-Type", "text/plain")}
        relayed = urllib.request.Request(address, request.body, headers)
        try:
            with urllib.request.urlopen(relayed) as reply:
                return Response(body=reply.read())
        except urllib.error.HTTPError as error:
            return Response(error.code, error.read())

    clickhouse.query(
        f"CREATE NAMED COLLECTION {db.name} AS url = '{seaweed.s3_endpoint()}/{bucket}/',"
        f" access_key_id = '{seaweed.KEY}', secret_access_key = '{seaweed.SECRET}'"
    )
    try:
        with serving(relay) as front:
            made = Executor(front)
            options = {
                "executor": "compute",
                "executor_collection": db.name,
                "executor_location": f"s3://{bucket}",
                "executor_min_rows": "0",
            }
            db.run(
                "CREATE SERVER compute FOREIGN DATA WRAPPER weir_clickhouse"
                f" OPTIONS (url {literal(front.url)});"
                " CREATE USER MAPPING FOR PUBLIC SERVER compute OPTIONS (user 'default');"
                f" ALTER SERVER lake {options_clause(options)}"
            )
            yield made
    finally:
        clickhouse.query(f"DROP NAMED COLLECTION {db.name}")
