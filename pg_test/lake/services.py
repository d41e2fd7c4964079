"""Strict stand-ins for R2 Data Catalog, Glue and S3 Tables, before the rig's catalog and store.

Each refuses what its service is reported to refuse, and throttles or expires keys now and then.
They follow vendors' documents and users' reports. None has been compared with the real service.
"""

import itertools
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from lake import front
from lake.front import Request, Response
from rig import seaweed
from rig.database import Database
from rig.session import options_clause

ACCOUNT = "123456789012"
HIVE_TABLE = "hive_logs"
"""Glue lists it in every namespace."""


def store_refusal(status: int, code: str) -> Response:
    return Response(status, f"<Error><Code>{code}</Code></Error>".encode())


def _invalid(message: str) -> Response:
    return Response.refusal(400, "InvalidInputException", message)


class Service:
    """What the three have in common. `catalog` and `store` are their fronts."""

    root: str
    """The path of the server's `uri`."""
    warehouse: str
    prefix: str
    region: str
    defaults: dict[str, str] = {}

    def __init__(self, stack: ExitStack) -> None:
        self.secret = secrets.token_hex(8)
        self.catalog = stack.enter_context(front.serving(self.answer_catalog))
        self.store = stack.enter_context(front.serving(self.answer_store))

    def options(self) -> dict[str, str]:
        return {"uri": self.catalog.url + self.root, "warehouse": self.warehouse}

    def mapping(self) -> dict[str, str]:
        raise NotImplementedError

    def admit(self, request: Request) -> Response | None:
        """The refusal, if any, of a request to the catalog, whatever it asks for."""
        raise NotImplementedError

    def create(self, table: dict[str, Any]) -> Response | None:
        """The refusal, if any, of a new table."""
        if table.get("stage-create") is not False:
            return _invalid("stage-create must be given, and be false")
        return _invalid("the catalog chooses the location") if "location" in table else None

    def amend(self, request: Request, answer: dict[str, Any]) -> dict[str, Any]:
        """What the service answers where the rig's catalog gives `answer`."""
        return answer

    def admit_to_store(self, request: Request) -> Response | None:
        scope = front.signer(request, self.secret) or ""
        return None if scope.endswith(f"/{self.region}/s3") else store_refusal(403, "AccessDenied")

    def answer_store(self, request: Request) -> Response:
        del self.store.requests[:-100]
        return self.admit_to_store(request) or front.store(front.signed_anew(request))

    def answer_catalog(self, request: Request) -> Response:
        del self.catalog.requests[:-100]
        if refusal := self.admit(request):
            return refusal
        if request.path == f"{self.root}/v1/config":
            if request.query != {"warehouse": self.warehouse}:
                return Response.refusal(404, "NoSuchWarehouseException")
            return Response.of({"defaults": self.defaults, "overrides": {"prefix": self.prefix}})
        base = f"{self.root}/v1/{self.prefix}/"
        if not request.target.startswith(base):
            return Response.refusal(404, "NotFoundException")
        request = replace(request, target=f"/v1/{request.target.removeprefix(base)}")
        if request.method == "POST" and (refusal := self._vet(request)):
            return refusal
        response = front.catalog(request)
        if response.status != 200:
            return response
        return Response.of(self.amend(request, response.json() | {"config": {}}))

    def _vet(self, request: Request) -> Response | None:
        if request.headers["Content-Type"] != "application/json":
            return Response(415)
        body = json.loads(request.body)
        if any(len(update.get("snapshot-ids", [0])) != 1 for update in body.get("updates", [])):
            return _invalid("a removal takes one snapshot")
        return self.create(body) if request.path.endswith("/tables") else None


class R2(Service):
    """A bearer token, vended keys that expire, parts of one size, and 429 for some commits."""

    root, warehouse = f"/{ACCOUNT}/bucket", f"{ACCOUNT}_bucket"
    prefix, region = "0b5e1a52-7c3d-4f60-9a11-5d2f8c0e7b44", "auto"
    STORE_REQUESTS_A_SESSION = 500

    def __init__(self, stack: ExitStack) -> None:
        self.token = secrets.token_hex(8)
        self.session, self._uses, self._changes = 0, itertools.count(1), itertools.count(1)
        self._parts: dict[str, dict[int, int]] = {}
        super().__init__(stack)

    def mapping(self) -> dict[str, str]:
        return {"token": self.token}

    def admit(self, request: Request) -> Response | None:
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return Response.refusal(401, "NotAuthorizedException")
        is_throttled = request.method == "POST" and next(self._changes) % 5 == 0
        return Response(429, headers={"Retry-After": "0"}) if is_throttled else None

    def amend(self, request: Request, answer: dict[str, Any]) -> dict[str, Any]:
        if "metadata" not in answer:
            return answer
        config = seaweed.server_options(self.store.url) | {"s3.region": self.region}
        if request.headers["X-Iceberg-Access-Delegation"] == "vended-credentials":
            config["s3.access-key-id"], config["s3.secret-access-key"] = "vended", self.secret
            config["s3.session-token"] = str(self.session)
        return answer | {"config": config}

    def admit_to_store(self, request: Request) -> Response | None:
        if refusal := super().admit_to_store(request):
            return refusal
        if request.headers["X-Amz-Security-Token"] != str(self.session):
            return store_refusal(403, "ExpiredToken")
        self.session += next(self._uses) % self.STORE_REQUESTS_A_SESSION == 0
        if upload := request.query.get("uploadId"):
            sizes = self._parts.setdefault(upload, {})
            if request.method == "PUT":
                sizes[int(request.query["partNumber"])] = len(request.body)
            elif request.method == "POST" and len({sizes[n] for n in sorted(sizes)[:-1]}) > 1:
                return store_refusal(400, "InvalidPart")
        return None


class _Aws(Service):
    """Signed requests, namespaces of one level, and 400 for every ninth request."""

    root, region = "/iceberg", "eu-west-1"
    signing_name: str

    def __init__(self, stack: ExitStack) -> None:
        self._requests = itertools.count(1)
        super().__init__(stack)

    def options(self) -> dict[str, str]:
        return super().options() | {
            "rest.sigv4-enabled": "true",
            "rest.signing-name": self.signing_name,
            "rest.signing-region": self.region,
            "s3.endpoint": self.store.url,
        }

    def mapping(self) -> dict[str, str]:
        return {"client.access-key-id": "own", "client.secret-access-key": self.secret}

    def admit(self, request: Request) -> Response | None:
        scope = front.signer(request, self.secret) or ""
        if not scope.endswith(f"/{self.region}/{self.signing_name}"):
            return Response.of({"message": "The signature does not match"}, 403)
        if next(self._requests) % 9 == 0:
            throttled = Response.of({"message": "Rate exceeded"}, 400)
            return replace(throttled, headers={"x-amzn-ErrorType": "ThrottlingException:"})
        return _invalid("a namespace has one level") if "%1F" in request.target else None


class Glue(_Aws):
    """Needs each new table's location, and lists a table that is not Iceberg's."""

    warehouse, prefix, signing_name = ACCOUNT, f"catalogs/{ACCOUNT}", "glue"
    namespaces_have_locations = True

    def admit(self, request: Request) -> Response | None:
        refusal = super().admit(request)
        if not refusal and request.path.endswith(f"/tables/{HIVE_TABLE}"):
            message = "Input table is not an iceberg table"
            return Response.refusal(404, "NoSuchIcebergTableException", message)
        return refusal

    def create(self, table: dict[str, Any]) -> Response | None:
        if table.get("stage-create"):
            return _invalid("Stage create is not supported")
        if not table.get("location", "").startswith("s3://"):
            return _invalid("Location information cannot be null while creating an iceberg table")
        return None

    def amend(self, request: Request, answer: dict[str, Any]) -> dict[str, Any]:
        if "identifiers" in answer:
            hive = {"namespace": [request.path.split("/")[3]], "name": HIVE_TABLE}
            return answer | {"identifiers": [hive, *(answer["identifiers"] or [])]}
        if named := re.fullmatch("/v1/namespaces/([^/]+)", request.path):
            location = {"location": f"s3://{seaweed.BUCKET}/{named[1]}/"}
            return answer | {"properties": location if self.namespaces_have_locations else {}}
        return answer


class S3Tables(_Aws):
    """Its store can be neither listed nor deleted from."""

    warehouse = f"arn:aws:s3tables:{_Aws.region}:{ACCOUNT}:bucket/tables"
    prefix, signing_name = quote(warehouse, ""), "s3tables"
    defaults = {"s3.delete-enabled": "false"}

    def admit_to_store(self, request: Request) -> Response | None:
        deletes = request.method == "DELETE" and "uploadId" not in request.query
        if deletes or {"delete", "list-type"} & request.query.keys():
            return store_refusal(403, "AccessDenied")
        return super().admit_to_store(request)


SERVICES: dict[str, type[Service]] = {"r2": R2, "glue": Glue, "s3tables": S3Tables}


@contextmanager
def standing_in(db: Database, name: str) -> Iterator[Service]:
    """The database's server `lake`, which must have no tables yet, becomes one of `SERVICES`."""
    with ExitStack() as stack:
        service = SERVICES[name](stack)
        db.run(
            "DROP USER MAPPING FOR PUBLIC SERVER lake; DROP SERVER lake;"
            " CREATE SERVER lake FOREIGN DATA WRAPPER weir_iceberg"
            f" {options_clause(service.options())};"
            f" CREATE USER MAPPING FOR PUBLIC SERVER lake {options_clause(service.mapping())}"
        )
        yield service
