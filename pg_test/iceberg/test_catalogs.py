"""Logins, retries and listings, through fronts on loopback that follow the REST protocol."""

import threading
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest
import trustme

from lake.front import Response, catalog, certified_by, signer
from lake.server import KEYS, TOTAL, Server, s3
from rig import postgres, seaweed
from rig.database import Database


def loads_table(request):
    return "/tables/" in request.path


def test_a_bearer_token_is_checked_by_every_statement(server, front):
    accepted = {"Bearer hush"}

    def answer(request):
        if request.headers["Authorization"] in accepted and request.headers["X-Realm"] == "r":
            return catalog(request)
        return Response.refusal(401, "NotAuthorizedException", request.headers["Authorization"])

    server.create(front(answer).url, KEYS | {"token": "hush", "header.X-Realm": "r"}).open()
    assert server.read() == TOTAL
    accepted.clear()
    server.fails(server.total, "28000", "401 Unauthorized (NotAuthorizedException)")
    assert server.check() == [("address", True), ("TLS", True), ("catalog login", False)]


class OAuth:
    def __init__(self, seconds):
        self.seconds, self.issued, self.valid, self.refusals = seconds, 0, set(), 0

    def __call__(self, request):
        if request.method == "POST":
            form = dict(parse_qsl(request.body.decode()))
            client = {"client_id": "me", "client_secret": "hush:&=+", "scope": "PRINCIPAL_ROLE:ALL"}
            if form != client | {"grant_type": "client_credentials"}:
                return Response.of({"error": "invalid_client", "error_description": str(form)}, 400)
            self.issued += 1
            self.valid.add(f"Bearer t{self.issued}")
            return Response.of({"access_token": f"t{self.issued}", "expires_in": self.seconds})
        if request.headers["Authorization"] in self.valid:
            return catalog(request)
        self.refusals += 1
        return Response.refusal(401, "NotAuthorizedException")


OAUTH = KEYS | {"credential": "me:hush:&=+"}


def test_an_oauth_token_is_kept_until_it_is_refused(server, front):
    oauth = OAuth(3600)
    catalog_front = front(oauth)
    server.create(catalog_front.url, OAUTH, scope="PRINCIPAL_ROLE:ALL").open()
    assert (server.db.value(server.total), oauth.issued) == (TOTAL, 1)
    assert catalog_front.requests[0].path == "/v1/oauth/tokens"
    oauth.valid.clear()
    assert (server.db.value(server.total), oauth.issued, oauth.refusals) == (TOTAL, 2, 1)


def test_an_expired_oauth_token_is_renewed_at_its_own_server(server, front):
    oauth = OAuth(0)
    login = front(oauth)
    options = {"scope": "PRINCIPAL_ROLE:ALL", "oauth2-server-uri": f"{login.url}/token"}
    server.create(front(oauth).url, OAUTH, **options).open()
    oauth.valid.clear()
    assert (server.db.value(server.total), oauth.refusals) == (TOTAL, 0)
    assert len(login.requests) == oauth.issued > 1


def test_a_wrong_oauth_credential(server, front):
    server.create(front(OAuth(60)).url, OAUTH)
    server.fails(server.importing(), "28000", "invalid_client")


@pytest.mark.parametrize(("secret", "works"), [(seaweed.SECRET, True), ("hush", False)])
def test_sigv4_with_a_prefix_as_s3_tables_has(server, front, secret, works):
    arn, prefix = "arn:aws:s3tables:eu-west-1:1:bucket/b", "arn%3Aaws%3As3tables%3Abucket%2Fb"

    def answer(request):
        if not (signer(request, seaweed.SECRET) or "").endswith("/eu-west-1/s3tables"):
            return Response.of({"message": "hush"}, 403)
        if request.path == "/iceberg/v1/config" and request.query == {"warehouse": arn}:
            return Response.of({"defaults": {"prefix": prefix}, "overrides": {}})
        return catalog(
            replace(request, target=request.target.replace(f"/iceberg/v1/{prefix}", "/v1"))
        )

    signing = {"sigv4-enabled": "true", "signing-name": "s3tables", "signing-region": "eu-west-1"}
    keys = {"client.access-key-id": seaweed.KEY, "client.secret-access-key": secret}
    options = {f"rest.{name}": value for name, value in signing.items()}
    server.create(f"{front(answer).url}/iceberg", keys, warehouse=arn, **options)
    if works:
        assert server.open().read() == TOTAL
    else:
        server.fails(server.importing(), "28000", "403 Forbidden")


def test_sigv4_without_keys_sends_nothing(server, front):
    catalog_front = front(catalog)
    server.create(catalog_front.url, {}, **{"rest.sigv4-enabled": "true"})
    server.fails(server.importing(), "28000", "no keys to sign")
    assert not catalog_front.requests


@pytest.mark.parametrize("place", ["config", "storage-credentials"])
def test_vended_credentials_are_renewed_in_the_middle_of_a_scan(server, front, place):
    generation, expire_at_data, expired = [1], [], []

    def store(request):
        if expire_at_data and request.path.endswith(".parquet"):
            generation[0] += expire_at_data.pop()
        signed = signer(request, f"hush{generation[0]}")
        if signed and request.headers["X-Amz-Security-Token"] == f"session{generation[0]}":
            return s3(request)
        expired.append(request)
        return Response(400, b"<Error><Code>ExpiredToken</Code><Token-0>hush</Token-0></Error>")

    def answer(request):
        response = catalog(request)
        if not loads_table(request):
            return response
        assert request.headers["X-Iceberg-Access-Delegation"] == "vended-credentials"
        n = generation[0]
        keys = {
            "access-key-id": "k",
            "secret-access-key": f"hush{n}",
            "session-token": f"session{n}",
        }
        keys = {f"s3.{name}": value for name, value in keys.items()}
        wrong = keys | {"s3.secret-access-key": "wrong"}
        by_prefix = [("s3://", wrong), ("s3://warehouse", keys), ("s3://warehouse-other", wrong)]
        vended = keys if place == "config" else [{"prefix": p, "config": c} for p, c in by_prefix]
        return Response.of(response.json() | {"config": {}} | {place: vended})

    server.create(front(answer).url, {}, **{"s3.endpoint": front(store).url}).open()
    assert (server.read(), expired) == (TOTAL, [])
    expire_at_data.append(1)
    assert server.read() == TOTAL
    assert expired and not expire_at_data


def test_pages_and_nested_namespaces(server, front):
    def answer(request):
        if "/namespaces/" not in request.path:
            return catalog(request)
        response = catalog(
            replace(request, target=request.path.replace("a%1Fb%20c", server.db.name))
        )
        if loads_table(request):
            return response
        page = int(request.query.get("pageToken", "0 &").split()[0])
        tables = response.json()["identifiers"]
        token = f"{page + 1} &" if page < len(tables) else None
        return Response.of({"identifiers": tables[page : page + 1], "next-page-token": token})

    assert server.create(front(answer).url).open("a.b c").read() == TOTAL
    assert server.db.value("SELECT to_regclass($1)", [f"{server.name}.u"])


def test_an_unchanged_table_is_not_sent_again(server, front):
    def answer(request):
        if request.headers["If-None-Match"] == '"v1"':
            return Response(304)
        return replace(catalog(request), headers={"ETag": '"v1"'})

    catalog_front, store = front(answer), front(s3)
    server.create(catalog_front.url, **{"s3.endpoint": store.url}).open().read()
    catalog_front.requests.clear()
    store.requests.clear()
    assert server.db.value(server.total) == TOTAL
    assert [request.headers["If-None-Match"] for request in catalog_front.requests] == ['"v1"']
    assert not store.requests


def test_busy_servers_are_retried_within_bounds(server, front):
    def flaky(serve):
        refusals = {}

        def answer(request):
            status = next(refusals.setdefault(request.target, iter([429, 503])), None)
            return Response(status) if status else serve(request)

        return answer

    catalog_front = front(flaky(catalog))
    server.create(catalog_front.url, **{"s3.endpoint": front(flaky(s3)).url})
    assert server.open().read() == TOTAL
    catalog_front.answer = lambda _: Response(503, headers={"Retry-After": "2"})
    catalog_front.requests.clear()
    server.fails(server.total, "HV000", "503 Service Unavailable")
    assert len(catalog_front.requests) <= 2


def test_a_stalled_server(server, front):
    catalog_front, release = front(catalog), threading.Event()
    server.create(catalog_front.url).open()
    catalog_front.answer = lambda request: release.wait() and catalog(request)
    server.fails(server.total, "08006", "timed out")
    release.set()
    assert server.read() == TOTAL


def test_a_stopped_catalog(server, closed_port):
    server.create(closed_port).fails(server.importing(), "08006", "connection refused")
    assert server.check() == [("address", False)]


def test_a_sound_server_passes_every_step(server):
    steps = ["address", "TLS", "catalog login", "storage"]
    assert server.create().check() == [(step, True) for step in steps]


def test_a_catalog_and_a_store_over_https(lake, front, monkeypatch):
    authority, trusted = trustme.CA(), lake.directory / "authority.pem"
    authority.cert_pem.write_to_path(trusted)
    usual, trust = postgres.Cluster.environment, {"SSL_CERT_FILE": str(trusted)}
    monkeypatch.setattr(postgres.Cluster, "environment", lambda cluster: usual(cluster) | trust)
    catalog_url, store_url = (front(serve, certified_by(authority)).url for serve in (catalog, s3))
    with postgres.temporary_cluster() as cluster, Database(cluster) as db:
        server = Server(db, "secure").create(catalog_url, **{"s3.endpoint": store_url})
        assert server.open(lake.name).read() == TOTAL
        assert ("TLS", True) in server.check()


def test_an_untrusted_certificate(server, front):
    tls = certified_by(trustme.CA())
    server.create(front(catalog, tls).url).fails(server.importing(), "08006", "certificate")
    assert server.check() == [("address", True), ("TLS", False)]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response(200, b"<html>hush</html>"), "not that of an Iceberg REST catalog"),
        (Response(404, b"hush"), "404 Not Found"),
        (Response(302, headers={"Location": "/hush"}), "302 Found"),
    ],
)
def test_a_url_that_is_no_catalog(server, front, response, cause):
    server.create(front(lambda _: response).url).fails(server.importing(), "HV000", cause)


def test_a_missing_schema_or_table(server, front):
    catalog_front = front(catalog)
    server.create(catalog_front.url).open()
    catalog_front.answer = lambda r: catalog(
        replace(r, target=r.target.replace("/tables/t", "/tables/x"))
    )
    server.fails(server.total, "42P01", "does not exist")
    server.fails(server.importing("nowhere"), "HV00Q", "does not exist")


@pytest.mark.parametrize("warehouse", [seaweed.WAREHOUSE, "file://{}-other", "file://{}/data"])
def test_a_catalog_cannot_name_local_files(server, front, local_table, warehouse):
    def answer(request):
        if not loads_table(request):
            return catalog(request) if "/namespaces" in request.path else Response.of({})
        config = {"warehouse": "file:///"}
        return Response.of({"metadata": local_table.metadata(), "config": config})

    server.create(front(answer).url, warehouse=warehouse.format(local_table.location))
    server.db.run(server.importing())
    server.fails(f"SELECT weir.scan('{server.name}.t')", "42501", "outside the server's warehouse")
