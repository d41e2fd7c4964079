"""Gives a database's server `lake` an executor, behind a front that records its statements."""

import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

import pytest

from lake.front import Front, Request, Response, serving
from rig import clickhouse, cluster, seaweed
from rig.cluster import Cluster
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
        return [statement for statement in sent if re.search(r"\b(s3|s3Cluster|null)\(", statement)]


needs_executor = pytest.mark.skipif(
    clickhouse.RELEASE == "24.8", reason="an executor needs ClickHouse 25.8"
)


@contextmanager
def executor(
    db: Database, bucket: str = "warehouse", nodes: Cluster | None = None
) -> Iterator[Executor]:
    """All that can go there does. The ClickHouse server is named `compute`."""
    urls = nodes.urls if nodes else [clickhouse.url()]

    def relay(request: Request) -> Response:
        address = f"{urls[0].rstrip('/')}{request.target}&{urlencode(made.profile)}"
        kept = {
            name: value
            for name, value in request.headers.items()
            if name.lower().startswith(("x-", "content-type"))
        }
        try:
            with urllib.request.urlopen(
                urllib.request.Request(address, request.body, kept)
            ) as reply:
                return Response(body=reply.read())
        except urllib.error.HTTPError as error:
            return Response(error.code, error.read())

    for url in urls:
        clickhouse.query(collection_sql(db.name, bucket), at=url)
    try:
        with serving(relay) as front:
            made = Executor(front)
            db.run(executor_sql(front.url, db.name, bucket, is_cluster=bool(nodes)))
            yield made
    finally:
        for url in urls:
            clickhouse.query(f"DROP NAMED COLLECTION {db.name}", at=url)


def collection_sql(name: str, bucket: str) -> str:
    return (
        f"CREATE NAMED COLLECTION {name}"
        f" AS url = '{seaweed.s3_endpoint()}/{bucket}/' NOT OVERRIDABLE,"
        f" access_key_id = '{seaweed.KEY}', secret_access_key = '{seaweed.SECRET}'"
    )


def executor_sql(url: str, collection: str, bucket: str, *, is_cluster: bool) -> str:
    options = {
        "executor": "compute",
        "executor_collection": collection,
        "executor_location": f"s3://{bucket}",
        "executor_min_rows": "0",
    }
    options |= {"executor_cluster": cluster.NAME} if is_cluster else {}
    return (
        f"CREATE SERVER compute FOREIGN DATA WRAPPER weir_clickhouse OPTIONS (url {literal(url)});"
        " CREATE USER MAPPING FOR PUBLIC SERVER compute OPTIONS (user 'default');"
        f" ALTER SERVER lake {options_clause(options)}"
    )
