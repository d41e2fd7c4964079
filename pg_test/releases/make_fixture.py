"""Makes a small database with the running release, and saves it for later releases to open.

`make fixture` runs it, on the release's own build. It uses nothing but the rig, so that it also
works as a plain script, with another checkout's `pg_test` on PYTHONPATH.
"""

import contextlib
import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

from rig import clickhouse, postgres, scripts
from rig.home import LOOPBACK, run_command
from rig.session import Session, literal

DATABASE = "shop"
ROLES = ("steward", "etl", "billing", "late", "analyst", "partner", "support", "outsider")
WAREHOUSE = "file:///proc/self/cwd/warehouse"
"""Iceberg's files name each other by absolute paths. A backend's working directory is its data
directory, so this one is right in any cluster, and no two clusters share it."""
CLICKHOUSE = "@CLICKHOUSE@"
"""Stands in the dump for the address of the rig's ClickHouse."""

SOURCES = f"""
CREATE EXTENSION weir;
CREATE SERVER lake FOREIGN DATA WRAPPER weir_iceberg
  OPTIONS (type 'postgres', warehouse '{WAREHOUSE}');
CREATE SCHEMA crm; CREATE SCHEMA mart;
GRANT USAGE ON SCHEMA crm, mart TO PUBLIC; GRANT CREATE ON SCHEMA mart TO etl, billing, late;
GRANT USAGE ON FOREIGN SERVER lake TO etl, billing, late;
CREATE FOREIGN TABLE crm.customers (
  n int, tenant text, customer_id bigint, device uuid, login text, email text, ssn text)
  SERVER lake OPTIONS (create_if_missing 'true');
CREATE FOREIGN TABLE crm.orders (
  n int, customer_id bigint, device uuid, login text, card numeric(12,0), friends int[], email text,
  amount numeric(9,2))
  SERVER lake OPTIONS (create_if_missing 'true');
CREATE TABLE accounts (n int PRIMARY KEY, tenant text, customer_id int, email text, prefs jsonb);
CREATE TABLE visits (n int, page text);

CREATE VIEW people AS
  SELECT n, (ARRAY['acme', 'bolt'])[1 + n % 2] AS tenant, 10 ^ (n - 1) AS customer_id,
         md5('device' || n)::uuid AS device, 'login' || n AS login, n || '@example.com' AS email
  FROM generate_series(1, 8) n;
CREATE PROCEDURE add_orders(first int, last int) LANGUAGE sql AS $$
  INSERT INTO crm.orders
  SELECT o, customer_id, device, login, 4000 + n, ARRAY[n, NULL, 70000], email, o * 1.25
  FROM generate_series(first, last) o JOIN public.people ON n = 1 + o % 8 $$;
"""

CLASSES = {
    "crm.customers": "tenant:tenant customer_id:user_id device:user_id login:handle email:email",
    "crm.orders": "customer_id:user_id device:user_id login:handle card:user_id friends:user_id"
    " email:email",
    "crm.profiles": "owner.customer_id:user_id owner.email:email tags.phone:phone",
    "accounts": "tenant:tenant customer_id:user_id email:email prefs.contact:email",
}

ROWS = """
SELECT weir.grant_all_rows('postgres', 'tenant');
INSERT INTO crm.customers SELECT *, '078-05-112' || n FROM people;
INSERT INTO accounts SELECT n, tenant, customer_id, email,
  jsonb_build_object('theme', 'dark', 'contact', email) FROM people;
INSERT INTO visits VALUES (1, '/'), (2, '/help'), (2, '/help');
CALL add_orders(1, 12);
SELECT weir.govern('accounts');
GRANT SELECT ON crm.customers, crm.orders, crm.profiles, accounts_governed, visits TO PUBLIC;
"""

POLICY = """
SELECT weir.deny('crm.customers', 'ssn');
SELECT weir.grant_rows('analyst', 'tenant', 'acme'), weir.grant_rows('partner', 'tenant', 'bolt'),
       weir.grant_all_rows('support', 'tenant'), weir.grant_all_rows('etl', 'tenant');
SELECT weir.create_row_policy(r, t, r::regrole, CASE r WHEN 'partner' THEN 'n < 6' ELSE 'true' END)
FROM unnest('{analyst,partner,support,etl}'::text[]) r,
     unnest('{crm.customers,accounts}'::regclass[]) t;
SELECT weir.grant_pii('support', 'email', NULL, 'answers mail', automatic => true),
       weir.grant_pii('support', 'user_id', '50 years', 'looks people up'),
       weir.grant_pii('billing', 'user_id', NULL, 'sends invoices', automatic => true);
SELECT weir.create_recogniser('logins', 'handle', '^login$');
SELECT weir.define_term('ARR', 'Yearly revenue'), weir.annotate('crm.orders', terms => '{ARR}');
SELECT weir.schedule('leap day', '0 0 29 2 *', 'SELECT 1');
"""

APPEND = "mode => 'append', cursor_column => 'n'"
MASKED = "allow_masked => true"
MODELS = [
    ("etl", "visits", "TABLE public.visits", APPEND),
    (
        "etl",
        "orders",
        "TABLE crm.orders",
        f"{APPEND}, {MASKED}, partition_by => 'truncate(1000, customer_id)'",
    ),
    (
        "etl",
        "spend",
        "SELECT customer_id, device, sum(amount) AS total FROM mart.orders GROUP BY 1, 2",
        "schedule => '0 0 29 2 *'",
    ),
    (
        "etl",
        "latest",
        "SELECT customer_id, device, n FROM mart.orders",
        "mode => 'merge', cursor_column => 'n', unique_key => 'customer_id, device'",
    ),
    ("etl", "accounts", "SELECT n, customer_id FROM public.accounts_governed", MASKED),
    ("etl", "twice", "SELECT n, customer_id, device FROM crm.customers", MASKED),
    ("etl", "draft", "SELECT n, customer_id FROM crm.orders", f"{APPEND}, {MASKED}"),
    ("etl", "on_draft", "TABLE mart.draft", APPEND),
    ("etl", "sums", "SELECT n, customer_id + 1 AS next FROM crm.orders", f"{APPEND}, {MASKED}"),
    ("etl", "owners", "SELECT n, owner FROM crm.profiles", f"{APPEND}, {MASKED}"),
    ("billing", "raw", "SELECT n, customer_id FROM crm.orders", f"{APPEND}, {MASKED}"),
    ("late", "late", "SELECT n, customer_id FROM crm.orders", f"{APPEND}, {MASKED}"),
]
"""Each one's owner, name in `mart`, query and options."""

# What was so when a model last wrote is no longer so.
AFTERWARDS = """
SELECT weir.revoke_pii('billing', 'user_id');
SELECT weir.grant_pii('late', 'user_id', NULL, 'came later', automatic => true);
SELECT weir.create_views('mart');
"""

DASHBOARD = """
SELECT weir.create_dashboard('sales', 'Sales');
SELECT weir.save_query('sales', 'By tenant', $$SELECT tenant, sum(total) AS total
  FROM crm.customers JOIN mart.spend USING (customer_id) GROUP BY 1 ORDER BY 1$$, 'bar');
SELECT weir.grant_dashboard('sales', 'partner');
"""

READERS = ("analyst", "partner", "support", "outsider")
READS = {
    "SELECT n, tenant, customer_id, device, login, email FROM crm.customers": "customer_id device",
    "SELECT ssn FROM crm.customers": "",
    "TABLE crm.orders": "customer_id device card friends",
    "TABLE crm.profiles": "owner",
    "TABLE accounts_governed": "customer_id",
    "TABLE accounts": "",
    "TABLE mart.visits": "",
    "TABLE mart.orders": "customer_id device card friends",
    "TABLE mart.spend": "customer_id device",
    "TABLE mart_views.spend": "customer_id device",
    "TABLE mart.latest": "customer_id device",
    "TABLE mart.accounts": "customer_id",
    "SELECT n, customer_id FROM mart.twice": "customer_id",
    "TABLE mart.draft": "",
    "TABLE mart.on_draft": "customer_id",
    "TABLE mart.raw": "",
    "TABLE mart.late": "customer_id",
    "TABLE mart.first_orders": "customer_id",
    "SELECT c.n, o.n FROM crm.customers c JOIN mart.orders o"
    " USING (customer_id, device, login)": "",
    "SELECT a.n, total FROM accounts_governed a JOIN mart.spend USING (customer_id)": "",
    "SELECT a.n, l.n FROM mart.accounts a JOIN mart.latest l USING (customer_id)": "",
    "SELECT title, query FROM weir.saved_queries": "",
}
"""Each query, and its columns that show hashes of integers or uuids."""


def write_profiles(cluster: postgres.Cluster) -> None:
    """Weir itself creates no struct and no map."""
    owner = pa.struct({"customer_id": pa.int64(), "email": pa.string(), "plan": pa.string()})
    schema = pa.schema({"n": pa.int32(), "owner": owner, "tags": pa.map_(pa.string(), pa.string())})
    rows = [
        {
            "n": n,
            "owner": {"customer_id": 10**n, "email": f"{n}@example.com", "plan": "pro"},
            "tags": {"colour": "red", "phone": f"+1 415 555 010{n}"},
        }
        for n in range(4)
    ]
    uri = (
        f"postgresql+psycopg://{postgres.SUPERUSER}@{LOOPBACK}:{cluster.port}/{DATABASE}"
        "?options=-csearch_path%3Dweir"
    )
    with contextlib.chdir(cluster.data), SqlCatalog("lake", uri=uri, warehouse=WAREHOUSE) as lake:
        lake.create_table("crm.profiles", schema).append(pa.Table.from_pylist(rows, schema))


def review(db: Session, table: str, classes: str = "") -> None:
    """Approves it with each `column:class`, and no class for any other column."""
    query = "SELECT attname FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0"
    chosen = dict(pair.split(":") for pair in classes.split())
    nested = {name.split(".")[0] for name in chosen if "." in name}
    # A column with fields is left to the scan, which then records the keys that it saw.
    plain = {name: "none" for name in db.column(query, [table]) if name not in nested}
    db.run("SELECT weir.scan($1::regclass)", [table])
    for name, class_ in (plain | chosen).items():
        db.run("SELECT weir.classify($1::regclass, $2, $3)", [table, name, class_])
    db.run("SELECT weir.approve($1::regclass)", [table])


def run_models(cluster: postgres.Cluster) -> None:
    for owner, name, _, _ in MODELS:
        with Session(cluster.connect(DATABASE, owner)) as session:
            session.run(f"CALL weir.run('mart.{name}')")


def fill(cluster: postgres.Cluster, db: Session) -> str:
    """Gives a time between the models' two runs."""
    db.run(SOURCES)
    password = clickhouse.USERS["reader"].password
    db.run(f"""
        CREATE SERVER events FOREIGN DATA WRAPPER weir_clickhouse
          OPTIONS (url '{clickhouse.own_url()}');
        CREATE USER MAPPING FOR PUBLIC SERVER events OPTIONS (user 'reader', password '{password}');
        UPDATE weir.classes SET mask = 'partial' WHERE class = 'email';
        INSERT INTO weir.classes VALUES ('handle', 'hash')""")
    write_profiles(cluster)
    db.run("IMPORT FOREIGN SCHEMA crm LIMIT TO (profiles) FROM SERVER lake INTO crm")
    for table in ("crm.customers", "crm.orders"):
        review(db, table, CLASSES[table])
    db.run(ROWS)
    for table, classes in CLASSES.items():
        review(db, table, classes)
    with Session(cluster.connect(DATABASE, "steward")) as steward:
        steward.run(POLICY)
    for owner, name, query, options in MODELS:
        with Session(cluster.connect(DATABASE, owner)) as session:
            session.run(
                f"SELECT weir.define_model('mart.{name}', 'lake', {literal(query)}, {options});"
                f" GRANT SELECT ON mart.{name} TO PUBLIC"
            )
    run_models(cluster)
    between: str = db.value("SELECT clock_timestamp()::text")
    for _, name, _, _ in MODELS:
        if name != "draft":
            review(db, f"mart.{name}", "customer_id:user_id" if name == "twice" else "")
    first = db.value("SELECT snapshot_id FROM weir.snapshots('mart.orders')")
    db.run(f"""
        CREATE FOREIGN TABLE mart.first_orders (n int, customer_id bigint) SERVER lake
          OPTIONS (table_name 'orders', snapshot_id '{first}');
        GRANT SELECT ON mart.first_orders TO PUBLIC;
        CALL add_orders(13, 20); INSERT INTO visits VALUES (3, '/')""")
    review(db, "mart.first_orders")
    run_models(cluster)
    db.run(AFTERWARDS)
    with Session(cluster.connect(DATABASE, "analyst")) as analyst:
        analyst.run(DASHBOARD)
    return between


def reads(cluster: postgres.Cluster) -> list[dict[str, object]]:
    found: list[dict[str, object]] = []
    for role in READERS:
        with Session(cluster.connect(DATABASE, role)) as session:
            for query, hashed in READS.items():
                answer = session.answer(query)
                found.append(
                    {
                        "role": role,
                        "query": query,
                        "sqlstate": answer.sqlstate,
                        "hashed": [c.name in hashed.split() for c in answer.columns],
                        "rows": sorted(answer.rows, key=str),
                    }
                )
    return found


def portable(dump: str) -> str:
    """Without this machine's address, and what an older Postgres does not know."""
    dump = dump.replace(clickhouse.own_url(), CLICKHOUSE).replace(",MAINTAIN,", ",")
    return re.sub(r"(?m)^(\\(un)?restrict .*|SET transaction_timeout = 0;)\n", "", dump)


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def save(cluster: postgres.Cluster, db: Session, between: str, directory: Path) -> None:
    directory.mkdir()
    lines = (json.dumps(read) + "\n" for read in reads(cluster))
    (directory / "reads.jsonl").write_text("".join(lines))
    ((records, now),) = db.rows("SELECT count(*), clock_timestamp()::text FROM weir.audit_log")
    facts = {"between_runs": between, "saved_at": now, "audit": records}
    (directory / "facts.json").write_text(json.dumps(facts) + "\n")
    (audit,) = (cluster.data / "weir_audit").iterdir()
    with tarfile.open(directory / "files.tar.xz", "w:xz") as files:
        files.add(audit, "audit", filter=anonymous)
        files.add(cluster.data / "warehouse", "warehouse", filter=anonymous)
    (directory / "dump.sql").write_text(portable(cluster.run("pg_dump", DATABASE).stdout))


def create_roles(session: Session) -> None:
    session.run("CREATE ROLE weir_steward")
    for role in ROLES:
        session.run(f"CREATE ROLE {role} LOGIN")
    session.run("GRANT weir_steward TO steward")


def main(_: list[str]) -> None:
    directory = Path(__file__).parent / scripts.version()
    shutil.rmtree(directory, ignore_errors=True)
    with postgres.temporary_cluster(**{"weir.scan_interval": "0"}) as cluster:
        # Under root, PyIceberg and the cluster run as different users, and both write there.
        os.umask(0)
        with Session(cluster.connect()) as session:
            create_roles(session)
            session.run(f"CREATE DATABASE {DATABASE}")
        with Session(cluster.connect(DATABASE)) as db:
            between = fill(cluster, db)
            os.umask(0o022)
            save(cluster, db, between, directory)


if __name__ == "__main__":
    run_command(main)
