"""IMPORT FOREIGN SCHEMA, weir.attach, weir.check and the embedded catalog."""

import shutil

import psycopg
import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.schema import Schema
from pyiceberg.types import IntegerType, NestedField

from rig.database import SERVERS, approve_unmasked
from rig.session import identifier

LONG = "x" * 61


def tables(db, schema):
    return db.column(
        "SELECT relname::text FROM pg_class WHERE relnamespace = $1::regnamespace ORDER BY relname",
        [schema],
    )


def columns(db, table):
    return db.rows(
        "SELECT attname::text, attnotnull, col_description(attrelid, attnum) FROM pg_attribute"
        " WHERE attrelid = $1::regclass AND attnum > 0 ORDER BY attnum",
        [table],
    )


def create(db, source, name):
    if source == "iceberg":
        db.catalog.create_table((db.name, name), pa.schema([("a", pa.int32())]))
    else:
        db.clickhouse(f"CREATE TABLE {identifier(name)} (a Int32) ENGINE Memory")


@pytest.fixture
def embedded(db):
    """PyIceberg's SQL catalog, on the tables behind the server local_lake."""
    catalog = SqlCatalog(
        "local_lake",
        uri=f"postgresql+psycopg://postgres@127.0.0.1:{db.cluster.port}/{db.name}"
        "?options=-csearch_path%3Dweir",
        warehouse=db.directory.as_uri(),
    )
    catalog.create_namespace("n")
    yield catalog
    catalog.close()


def numbers(*values):
    return pa.table({"a": pa.array(values, pa.int64())})


def open_embedded(db, embedded):
    table = embedded.create_table("n.t", numbers().schema)
    table.append(numbers(1, 2))
    db.run("IMPORT FOREIGN SCHEMA n FROM SERVER local_lake INTO public")
    approve_unmasked(db, "t")
    return table


def test_limit_to_and_except(db, source):
    for name in ("one", "two", "three"):
        create(db, source, name)
    for clause, expected in [
        ("", ["one", "three", "two"]),
        ("LIMIT TO (one, two)", ["one", "two"]),
        ("EXCEPT (one, absent)", ["three", "two"]),
        ("EXCEPT (one, two, three)", []),
    ]:
        with db.trial():
            db.run(
                f"IMPORT FOREIGN SCHEMA {db.name} {clause} FROM SERVER {SERVERS[source]} INTO heap"
            )
            assert tables(db, "heap") == expected
    rest = f"FROM SERVER {SERVERS[source]} INTO heap"
    error = db.error(f"IMPORT FOREIGN SCHEMA {db.name} LIMIT TO (thre) {rest}")
    assert (error.sqlstate, error.diag.message_hint) == ("42P01", 'Perhaps you meant "three".')
    try:
        db.run(f"IMPORT FOREIGN SCHEMA absent_{db.name} {rest}")
        complaint = db.notices[-1]
    except psycopg.Error as missing:
        complaint = str(missing)
    assert f"absent_{db.name}" in complaint
    assert db.error(f"IMPORT FOREIGN SCHEMA {db.name} {rest} OPTIONS (a 'b')").sqlstate == "HV00D"


def test_comments_come_along_and_not_null_does_not(db, source):
    comment = "it's \\ ; DROP"
    if source == "iceberg":
        schema = Schema(NestedField(1, "a", IntegerType(), required=True, doc=comment))
        db.catalog.create_table((db.name, "t"), schema, properties={"comment": "All of it"})
    else:
        db.clickhouse(
            r"CREATE TABLE t (a Int32 COMMENT 'it\'s \\ ; DROP') ENGINE Memory COMMENT 'All of it'"
        )
    db.import_table(source, "t", approve=False)
    assert columns(db, f"{source}.t") == [("a", False, comment)]
    assert db.value(f"SELECT obj_description('{source}.t'::regclass)") == "All of it"


def test_an_unreadable_column_is_left_out(db):
    db.clickhouse("CREATE TABLE t (a Int32, s AggregateFunction(uniq, Int32)) ENGINE Memory")
    db.import_table("clickhouse", "t", approve=False)
    assert [name for name, *_ in columns(db, "clickhouse.t")] == ["a"]
    assert db.notices == ['column "s" is left out of foreign table "clickhouse.t"']


def test_awkward_column_names_each_read_their_own_column(db, source):
    plain = ["Id", "id", "select", "größe 名", 'a"b; --', "xmin_"]
    names = [*plain, "xmin", "ctid", f"{LONG}aaa1", f"{LONG}aaa2", f"{LONG}名名", "y" * 70]
    data = pa.table({name: [number] for number, name in enumerate(names)})
    if source == "iceberg":
        db.catalog.create_table((db.name, "t"), data.schema).append(data)
    else:
        listed = ", ".join(f"{identifier(name)} Int64" for name in names)
        db.clickhouse(f"CREATE TABLE t ({listed}) ENGINE Memory")
        db.clickhouse(f"INSERT INTO t VALUES {tuple(range(len(names)))}")
    db.import_table(source, "t")
    local = [name for name, *_ in columns(db, f"{source}.t")]
    assert local[: len(plain)] == plain
    assert db.rows(f"TABLE {source}.t") == [tuple(range(len(names)))]
    assert db.rows(f'SELECT ctid_, "{LONG}名名", {"y" * 70} FROM {source}.t') == [(7, 10, 11)]
    assert db.error(f"SELECT {LONG}aaa2 FROM {source}.t").sqlstate == "42703"


def test_table_names_that_collide(db):
    for name in ("Mixed", "mixed", f"{LONG}aaa1", f"{LONG}aaa2"):
        create(db, "clickhouse", name)
    db.run(f"IMPORT FOREIGN SCHEMA {db.name} FROM SERVER events INTO heap")
    assert len(tables(db, "heap")) == 4
    db.run(f'IMPORT FOREIGN SCHEMA {db.name} LIMIT TO ("Mixed") FROM SERVER events INTO clickhouse')
    assert tables(db, "clickhouse") == ["Mixed"]


def test_import_and_check_need_usage(db):
    plain = db.session(db.role("plain"))
    assert plain.error("IMPORT FOREIGN SCHEMA n FROM SERVER lake INTO heap").sqlstate == "42501"
    assert plain.error("SELECT weir.check('lake')").sqlstate == "42501"


def test_check_names_the_step_that_fails(db):
    db.table("t", "a int", [(1,)])
    outcomes = "SELECT ok FROM weir.check($1)"
    for server in ("lake", "local_lake", "events"):
        assert set(db.column(outcomes, [server])) == {True}
    db.run("ALTER USER MAPPING FOR PUBLIC SERVER events OPTIONS (SET password 'CANARY')")
    steps = db.rows("SELECT ok, detail FROM weir.check('events')")
    assert steps[0][0] and not steps[-1][0]
    assert "CANARY" not in str(steps)
    assert db.error(outcomes, ["absent"]).sqlstate == "42704"


def test_pyiceberg_writes_the_embedded_catalog(db, embedded):
    table = open_embedded(db, embedded)
    role = db.role("plain")
    db.run(f"GRANT SELECT ON t TO {role}")
    plain = db.session(role)
    assert plain.error("TABLE weir.iceberg_tables").sqlstate == "42501"
    plain.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    table.append(numbers(4))
    assert plain.value("SELECT sum(a) FROM t") == 3
    plain.run("COMMIT")
    assert plain.value("SELECT sum(a) FROM t") == 7
    assert embedded.load_table("n.t").scan().to_arrow().num_rows == 3
    embedded.drop_table("n.t")
    assert plain.error("TABLE t").sqlstate == "42P01"


def test_the_embedded_catalog_beside_a_parallel_scan(db, embedded):
    open_embedded(db, embedded)
    db.run("CREATE TABLE big WITH (parallel_workers = 2) AS SELECT generate_series(1, 999) AS a")
    query = "SELECT count(*) FROM big UNION ALL SELECT sum(a) FROM t"
    free = {"parallel_setup_cost": "0", "parallel_tuple_cost": "0", "weir.pushdown": "off"}
    with db.trial(free):
        assert "Gather" in db.plan(query)
        assert sorted(db.column(query)) == [3, 999]


def test_embedded_namespaces(db, embedded):
    db.run("IMPORT FOREIGN SCHEMA n FROM SERVER local_lake INTO heap")
    assert tables(db, "heap") == []
    assert db.error("IMPORT FOREIGN SCHEMA m FROM SERVER local_lake INTO heap").sqlstate == "HV00Q"
    embedded.create_namespace("n.inner")
    embedded.create_table("n.inner.t", numbers().schema)
    db.run('IMPORT FOREIGN SCHEMA "n.inner" FROM SERVER local_lake INTO heap')
    assert tables(db, "heap") == ["t"]


def test_the_embedded_catalog_follows_its_servers_name(db, embedded):
    open_embedded(db, embedded)
    role = db.role("owner")
    db.run(f"ALTER SERVER local_lake OWNER TO {role}")
    rename = "ALTER SERVER local_lake RENAME TO pond"
    assert db.session(role).error(rename).sqlstate == "42501"
    db.run(f"{rename}; IMPORT FOREIGN SCHEMA n FROM SERVER pond INTO heap")
    assert tables(db, "heap") == ["t"]


def test_attach_reads_a_copied_table(db, embedded):
    table = open_embedded(db, embedded)
    copy = db.directory / "copy"
    shutil.move(table.location().removeprefix("file://"), copy)
    metadata = table.metadata_location.replace(table.location(), copy.as_uri())
    attach = "SELECT weir.attach($1, $2, $3, relocate_from => $4, relocate_to => $5)::text"
    moved = [metadata, table.location(), copy.as_uri()]
    assert db.value(attach, ['heap."A b"', "local_lake", *moved]) == 'heap."A b"'
    approve_unmasked(db, 'heap."A b"')
    assert db.value('SELECT sum(a) FROM heap."A b"') == 3
    assert db.value(attach, ["bare", "local_lake", *moved]) == "bare"
    for arguments, sqlstate in [
        (["bare", "local_lake", *moved], "42P07"),
        (["absent.t", "local_lake", *moved], "3F000"),
        (["u", "events", *moved], "42809"),
        ([None, "local_lake", *moved], "22023"),
    ]:
        assert db.error(attach, arguments).sqlstate == sqlstate
    role = db.role("plain")
    db.run(
        f"GRANT USAGE ON FOREIGN SERVER local_lake TO {role}; GRANT ALL ON SCHEMA heap TO {role}"
    )
    assert db.session(role).error(attach, ["heap.u", "local_lake", *moved]).sqlstate == "42501"
