"""Each kind of object store: its keys, its failures, and how little is fetched from it."""

import base64
import json
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pytest

from lake.front import Response, catalog, download, signer
from lake.server import KEYS, TOTAL, s3
from lake.writer import Table, column, list_of, struct_of
from rig import seaweed
from rig.session import options_clause

ACCOUNT_KEY = base64.b64encode(b"hush").decode()
AZURE = "abfss://box@acme.dfs.core.windows.net"


def from_directory(request, directory):
    """Serves the directory as the bucket or container `box`."""
    path = Path(directory + unquote(request.path).removeprefix("/box"))
    return download(request, path.read_bytes())


def test_a_stopped_store(server, closed_port):
    server.create(**{"s3.endpoint": closed_port}).db.run(server.importing())
    server.fails(f"SELECT weir.scan('{server.name}.t')", "08006", "connection refused")


def test_a_wrong_key(server):
    server.create(mapping=KEYS | {"s3.secret-access-key": "hush"}).db.run(server.importing())
    server.fails(f"SELECT weir.scan('{server.name}.t')", "28000", "SignatureDoesNotMatch")
    assert server.check()[-2:] == [("catalog login", True), ("storage", False)]


def test_one_role_is_not_served_from_what_another_read(server):
    role = server.db.role("other")
    wrong = options_clause(KEYS | {"s3.secret-access-key": "hush"})
    server.create().open().db.run(
        f"CREATE USER MAPPING FOR {role} SERVER {server.name} {wrong};"
        f"GRANT USAGE ON SCHEMA {server.name} TO {role}; GRANT SELECT ON {server.name}.t TO {role}"
    )
    assert server.read() == TOTAL
    with server.db.trial({"role": role}):
        server.fails(server.total, "28000", "403")


def test_a_new_connection_fetches_no_file_again(server, front):
    store = front(s3)
    server.create(**{"s3.endpoint": store.url}).open().read()
    store.requests.clear()
    assert server.db.session().value(server.total) == TOTAL
    assert not store.requests


@pytest.mark.parametrize(
    ("root", "host_option", "mapping", "is_authorized"),
    [
        ("s3://box", "s3.endpoint", {}, lambda r: "Authorization" not in r.headers),
        ("s3a://box", "s3.endpoint", KEYS, lambda r: signer(r, seaweed.SECRET)),
        ("gs://box", "gcs.service.host", {}, lambda r: "Authorization" not in r.headers),
        (
            *("gs://box", "gcs.service.host", {"gcs.oauth2.token": "hush"}),
            lambda r: r.headers["Authorization"] == "Bearer hush",
        ),
        (AZURE, "adls.account-host", {}, lambda r: "Authorization" not in r.headers),
        (
            *(AZURE, "adls.account-host", {"adls.sas-token": "sv=1&sig=hush%2B"}),
            lambda r: r.query == {"sv": "1", "sig": "hush+"},
        ),
        (
            *(AZURE, "adls.account-host", {"adls.account-key": ACCOUNT_KEY}),
            lambda r: r.headers["Authorization"].startswith("SharedKey acme:"),
        ),
    ],
    ids=["s3", "s3 keys", "gcs", "gcs token", "azure", "azure sas", "azure key"],
)
def test_stores(server, front, local_table, root, host_option, mapping, is_authorized):
    def answer(request):
        allowed = is_authorized(request)
        return from_directory(request, local_table.location) if allowed else Response(403)

    store = front(answer)
    server.create(mapping=mapping, **{host_option: store.url}).attach(local_table, root)
    assert server.read() == TOTAL
    # Even with everything cached, the store has its say.
    store.answer = lambda _: Response(403, b"<Error><Code>Denied</Code>hush</Error>")
    server.fails(server.total, "28000", "403 Forbidden (Denied)")


@pytest.mark.parametrize(
    "host", ["acme.dfs.core.chinacloudapi.cn", "acme.blob.core.usgovcloudapi.net"]
)
def test_a_token_that_is_vended_for_another_azure_cloud(server, front, local_table, host):
    def listed(request):
        if "/tables/" not in request.path:
            return catalog(request)
        text = json.dumps(local_table.metadata()).replace(
            local_table.location, f"abfss://box@{host}"
        )
        tokens = {f"adls.sas-token.{host}": "sig=hush", "adls.sas-token.acme": "sig=wrong"}
        loaded = {"metadata": json.loads(text), "config": tokens}
        return Response.of(loaded | {"metadata-location": f"abfss://box@{host}/m.json"})

    store = front(lambda request: download(request, b"{}"))
    server.create(front(listed).url, {}, **{"adls.account-host": store.url})
    assert server.check()[-1] == ("storage", True)
    assert [request.query for request in store.requests] == [{"sig": "hush"}]


def test_credentials_do_not_follow_a_location_out_of_azure(server, front):
    store = front(lambda _: Response(403))
    location = f"abfss://box@{store.url.removeprefix('http://')}/v1.metadata.json"
    server.create(mapping={"adls.sas-token": "sig=hush"})
    attach = f"SELECT weir.attach('{server.name}.t', '{server.name}', '{location}')"
    server.fails(attach, "22023", "not one of Azure's")


def test_a_new_connection_fetches_no_delete_file_again(server, front, local_table):
    data = local_table.data(pa.table({"id": [100, 200]}))
    local_table.commit(data, local_table.position_deletes({data.path: [0]}))
    local_table.commit(local_table.equality_deletes(pa.table({"id": [200]})))
    store = front(lambda request: from_directory(request, local_table.location))
    server.create(**{"s3.endpoint": store.url}).attach(local_table)
    assert server.read() == TOTAL
    store.requests.clear()
    assert server.db.session().value(server.total) == TOTAL
    assert [request.path for request in store.requests] == ["/box/metadata/v1.metadata.json"]


def test_only_the_bytes_that_a_query_needs_are_fetched(server, front):
    rows = 40_000
    noise = [b"%040d" % n for n in range(rows)]
    point = struct_of(column(4, "x", "long"), column(5, "noise", "binary"))
    fields = [
        column(1, "id", "long"),
        column(2, "noise", list_of(9, "binary")),
        column(3, "p", point),
    ]
    table = Table(f"{server.db.directory}/{server.name}", fields)
    points = [{"x": n, "noise": noise[n]} for n in range(rows)]
    data = pa.table({"id": range(rows), "noise": [[n] for n in noise], "p": points})
    file = table.data(data, row_group_size=rows // 4, compression="none", use_dictionary=False)
    table.commit(file)
    sizes = []

    def answer(request):
        response = from_directory(request, table.location)
        sizes.extend([len(response.body)] if request.path.endswith(".parquet") else [])
        return response

    server.create(**{"s3.endpoint": front(answer).url}).attach(table)

    def fetched(query, expected):
        server.db.run("SELECT weir.clear_cache()")
        sizes.clear()
        assert server.db.value(query.replace(" t ", f" {server.name}.t ")) == expected
        return len(sizes), sum(sizes) / file.entry["file_size_in_bytes"]

    # The footer, then one request for the neighbouring columns of the one row group.
    requests, share = fetched("SELECT cardinality(noise) FROM t WHERE id = 5", 1)
    assert requests == 2 and share < 0.2
    _, share = fetched("SELECT count(*) FROM t WHERE p ->> 'x' = '7'", 1)
    assert share < 0.15
