"""Creating and altering Iceberg tables from SQL, and all that must leave them alone."""

import pyarrow as pa
import pytest
from pyiceberg.types import StringType

from lake.managed import CATALOGS, Managed
from rig.database import Database, approve_unmasked, drop_namespace
from rig.session import Session


@pytest.fixture(scope="module")
def db(module_db):
    module_db.run("GRANT CREATE ON SCHEMA public TO PUBLIC")
    module_db.builder = module_db.role("builder")
    module_db.run(f"GRANT USAGE ON FOREIGN SERVER lake, local_lake TO {module_db.builder}")
    return module_db


@pytest.fixture(params=CATALOGS)
def t(request, db, tmp_name):
    return Managed(db, tmp_name, request.param)


def options(t):
    listed = "SELECT o.* FROM pg_foreign_table, pg_options_to_table(ftoptions) o"
    return dict(t.db.rows(f"{listed} WHERE ftrelid = '{t}'::regclass"))


def layout(t):
    table = t.load()
    name = table.schema().find_column_name
    return (
        [f"{f.transform}({name(f.source_id)})" for f in table.spec().fields],
        [
            f"{f.transform}({name(f.source_id)}) {f.direction} {f.null_order}"
            for f in table.sort_order().fields
        ],
    )


def test_every_type_and_transform(db, t):
    types = {
        "bigint NOT NULL": "long",
        "int": "int",
        "timestamptz": "timestamptz",
        "timestamp": "timestamp",
        "date": "date",
        "date ": "date",
        "text": "string",
        "numeric(12,2)": "decimal(12, 2)",
        "boolean": "boolean",
        "real": "float",
        "float8": "double",
        "time": "time",
        "uuid": "uuid",
        "bytea": "binary",
        "varchar": "string",
        "int[]": "list<int>",
    }
    t.create(
        ", ".join(f"c{n} {declared}" for n, declared in enumerate(types)),
        partition_by="bucket(16, c0), C1, hour(c2), day(c3), month(c4), year(c5), truncate(3, c6)",
        sort_by="c0 desc, day(c2) NULLS FIRST",
    )
    assert [ty for _, _, ty in t.fields()] == list(types.values())
    assert [f.name for f in t.load().schema().fields if f.required] == ["c0"]
    assert layout(t) == (
        ["bucket[16](c0)", "identity(c1)", "hour(c2)", "day(c3)"]
        + ["month(c4)", "year(c5)", "truncate[3](c6)"],
        ["identity(c0) DESC NULLS FIRST", "day(c2) ASC NULLS FIRST"],
    )
    assert db.rows(f"SELECT * FROM {t}") == []
    assert options(t).keys() == {"schema_name", "table_name", "partition_by", "sort_by"}


@pytest.mark.parametrize("version", ["2", "3"])
def test_format_version(db, tmp_name, version):
    t = Managed(db, tmp_name).create("id int", format_version=version)
    assert t.load().format_version == int(version)


def test_names_default_to_the_local_ones_and_survive_a_rename(db, tmp_name):
    db.run(f'CREATE SCHEMA "../{tmp_name}"')
    table = f'"../{tmp_name}"."It\'s /.."'
    create = f'CREATE FOREIGN TABLE {table} ("A b" int) SERVER local_lake'
    db.run(f"{create} OPTIONS (create_if_missing 'true', partition_by '\"A b\"')")
    db.run(f"ALTER FOREIGN TABLE {table} RENAME TO {tmp_name}")
    db.run(f'ALTER FOREIGN TABLE "../{tmp_name}".{tmp_name} SET SCHEMA public')
    db.run(f"SELECT weir.approve('{tmp_name}'); INSERT INTO {tmp_name} VALUES (1)")
    assert Managed(db, "It's /..").rows() == [(1,)]
    assert not (db.directory.parent / tmp_name).exists()


def test_a_missing_namespace_is_created_in_a_rest_catalog(db, tmp_name):
    create = f"CREATE FOREIGN TABLE {tmp_name}.t (id int) SERVER lake"
    db.run(f"CREATE SCHEMA {tmp_name}; {create} OPTIONS (create_if_missing 'true')")
    try:
        assert db.catalog.list_tables(tmp_name) == [(tmp_name, "t")]
    finally:
        drop_namespace(db.catalog, tmp_name)


def test_types_that_iceberg_lacks_are_plain_to_other_engines(db, tmp_name):
    t = Managed(db, tmp_name).create("a smallint, b jsonb, c char(5), d interval")
    db.run(f"""INSERT INTO {t} VALUES (1, '{{"k": 1}}', 'x', '26 hours')""")
    assert t.rows() == [(1, '{"k": 1}', "x", "PT26H")]


def test_plain_numeric_never_rounds(db, tmp_name):
    db.notices.clear()
    t = Managed(db, tmp_name).create("free numeric, price numeric(5,2)")
    assert db.notices == ['column "free" is stored as numeric(38,20)']
    db.run(f"ALTER FOREIGN TABLE {t} ALTER price TYPE numeric")
    assert [ty for _, _, ty in t.fields()] == ["decimal(38, 20)", "decimal(5, 2)"]
    for values, named in [("1e-21, 1", "free"), ("1e18, 1", "free"), ("1, 1.005", "price")]:
        assert f'"{named}"' in str(db.error(f"INSERT INTO {t} VALUES ({values})"))
    db.run(f"INSERT INTO {t} VALUES (1 / 3.0, 1.5)")
    assert db.rows(f"SELECT free = 1 / 3.0, price::text FROM {t}") == [(True, "1.50")]


@pytest.mark.parametrize(
    ("columns", "given", "named"),
    [
        ("id int", {"partition_by": "day(odd)"}, "odd"),
        ("odd int", {"partition_by": "day(odd)"}, "odd"),
        ("id int", {"partition_by": "bucket(0, id)"}, "bucket"),
        ("id int", {"sort_by": "odd DESC"}, "odd"),
        ("id int", {"format_version": "1"}, "format_version"),
        ("id int", {"ref": "old"}, "ref"),
    ],
)
def test_a_bad_definition_creates_nothing(db, tmp_name, columns, given, named):
    t = Managed(db, tmp_name, "lake")
    error = db.error(t.statement(columns, **given))
    assert named in str(error) and error.sqlstate != "XX000"
    assert not db.catalog.table_exists((db.name, tmp_name))
    assert db.value(f"SELECT to_regclass('{t}')") is None


def test_an_existing_table_is_left_as_it_is_and_survives_a_drop(db, t):
    t.create("id int, note text", partition_by="id")
    db.run(f"INSERT INTO {t} VALUES (1, 'a')")
    before = t.load().metadata_location
    db.run(f"DROP FOREIGN TABLE {t}")
    db.notices.clear()
    t.create("id int", partition_by="bucket(4, id)")
    assert "already exists" in db.notices[0]
    assert (t.load().metadata_location, options(t)["partition_by"]) == (before, "id")
    assert db.rows(f"TABLE {t}") == [(1,)]
    assert db.rows(f"SELECT FROM weir.managed_tables WHERE relation = '{t}'::regclass") == []


def test_the_embedded_catalog_creates_with_the_transaction(db, tmp_name):
    t, listed = Managed(db, tmp_name), "SELECT FROM weir.iceberg_tables WHERE table_name = $1"
    with db.trial():
        t.create("id int")
        db.run(f"INSERT INTO {t} VALUES (1)")
        assert db.rows(f"TABLE {t}") == [(1,)]
    assert not db.rows(listed, [tmp_name])
    with db.connection.transaction():
        t.create("id int")
        db.run(f"INSERT INTO {t} VALUES (2)")
    assert t.rows() == [(2,)]


def test_add_drop_rename_and_widen(db, t):
    t.create("id int NOT NULL, gone text, price numeric(5,2), ratio real")
    db.run(f"INSERT INTO {t} VALUES (1, 'old', 1.25, 0.5)")
    db.run(f"ALTER FOREIGN TABLE {t} RENAME COLUMN price TO amount")
    assert db.value(f"SELECT amount::text FROM {t}") == "1.25"
    db.run(
        f"ALTER TABLE {t} DROP gone, ADD gone text, ALTER id TYPE bigint, ALTER id DROP NOT NULL,"
        " ALTER amount TYPE numeric(20,2), ALTER ratio TYPE float8"
    )
    assert t.fields() == [
        (1, "id", "long"),
        (3, "amount", "decimal(20, 2)"),
        (4, "ratio", "double"),
        (5, "gone", "string"),
    ]
    assert not any(field.required for field in t.load().schema().fields)
    for column in ("gone", "id"):
        assert db.error(f"SELECT {column} FROM {t}").sqlstate == "42501"
    approve_unmasked(db, t.name)
    db.run(f"INSERT INTO {t} VALUES (5000000000, 123456.75, 0.1, 'new')")
    assert db.rows(f"TABLE {t} ORDER BY id") == t.rows()
    assert [row[3] for row in t.rows()] == [None, "new"]


def test_a_rename_keeps_the_mask(db, t):
    t.create("id int, a text, b text")
    db.run(
        f"INSERT INTO {t} VALUES (1, 'secret', 'open'); SELECT weir.classify('{t}', 'a', 'secret')"
    )
    for old, new in [("a", "spare"), ("b", "a"), ("spare", "b")]:
        db.run(f"ALTER FOREIGN TABLE {t} RENAME {old} TO {new}")
    assert db.rows(f"SELECT a, b FROM {t}") == [("open", "[redacted]")]


def test_changing_the_layout(db, t):
    t.create("id int, day date", partition_by="month(day)")
    db.run(f"INSERT INTO {t} VALUES (1, '2026-01-05')")
    assert db.error(f"ALTER FOREIGN TABLE {t} DROP day").sqlstate == "2BP01"
    db.run(
        f"ALTER FOREIGN TABLE {t} ADD region text,"
        " OPTIONS (SET partition_by 'region, bucket(4, id)', ADD sort_by 'id')"
    )
    db.run(f"ALTER FOREIGN TABLE {t} RENAME id TO key")
    assert layout(t) == (["identity(region)", "bucket[4](key)"], ["identity(key) ASC NULLS LAST"])
    assert options(t)["partition_by"] == "region, bucket(4, key)"
    approve_unmasked(db, t.name)
    db.run(f"INSERT INTO {t} VALUES (2, '2026-02-05', 'eu')")
    db.run(f"ALTER FOREIGN TABLE {t} OPTIONS (DROP partition_by, DROP sort_by)")
    assert layout(t) == ([], [])
    assert db.rows(f"TABLE {t} ORDER BY 1") == t.rows() and len(t.rows()) == 2


@pytest.mark.parametrize(
    "change",
    [
        "ALTER id TYPE int",
        "ALTER id TYPE text",
        "ALTER id TYPE varchar(5)",
        "ALTER price TYPE numeric(9,3)",
        "ALTER id SET NOT NULL",
        "ADD more int DEFAULT 1",
        "ADD more int NOT NULL",
        "DROP price, OPTIONS (ADD partition_by 'price')",
        "OPTIONS (ADD create_if_missing 'true')",
        "OPTIONS (ADD format_version '3')",
    ],
)
def test_a_refused_change_changes_nothing(db, tmp_name, change):
    t = Managed(db, tmp_name).create("id bigint, price numeric(5,2)")
    before = t.load().metadata_location
    assert db.error(f"ALTER FOREIGN TABLE {t} {change}").sqlstate != "XX000"
    assert t.load().metadata_location == before
    assert db.rows(f"SELECT id, price FROM {t}") == []


def test_changes_commit_and_roll_back_with_the_transaction(db, t):
    t.create("id int, note text")
    db.run(f"INSERT INTO {t} VALUES (1, 'a')")
    with db.connection.transaction():
        with db.trial():
            db.run(f"ALTER FOREIGN TABLE {t} DROP note")
        db.run(f"ALTER FOREIGN TABLE {t} ADD extra int")
        approve_unmasked(db, t.name)
        db.run(f"INSERT INTO {t} VALUES (2, 'b', 7)")
        if t.server == "lake":
            assert len(t.fields()) == 2
    with db.trial():
        db.run(f"ALTER FOREIGN TABLE {t} DROP note")
    assert t.rows() == [(1, "a", None), (2, "b", 7)]


def test_an_imported_table_is_altered_locally_until_it_is_managed(db, tmp_name):
    db.table(tmp_name, pa.table({"id": [1], "a": ["x"], "b": ["y"]}), sources=["iceberg"])
    t, table = Managed(db, tmp_name, "lake"), f"iceberg.{tmp_name}"
    before = t.load().metadata_location
    db.run(f"ALTER FOREIGN TABLE {table} DROP a")
    assert "not its Iceberg table" in db.notices[-1]
    error = db.error(f"ALTER FOREIGN TABLE {table} OPTIONS (partition_by 'id')")
    assert error.sqlstate == "42501" and "weir.manage" in error.diag.message_hint

    db.run(f"SELECT weir.manage('{table}'); ALTER FOREIGN TABLE {table} ADD a text")
    assert t.load().metadata_location == before
    db.run(f"ALTER FOREIGN TABLE {table} RENAME b TO c")
    assert [name for _, name, _ in t.fields()] == ["id", "a", "c"]
    assert db.value(f"SELECT c FROM {table}") == "y"
    db.run(f"SELECT weir.unmanage('{table}'); ALTER FOREIGN TABLE {table} DROP c")
    assert len(t.fields()) == 3


def test_following_the_source_never_changes_it(db, tmp_name):
    t = Managed(db, tmp_name, "lake").create("id int, a text, b text, c text")
    with t.load().update_schema() as update:
        update.rename_column("a", "renamed").delete_column("b").add_column("new", StringType())
    before = t.load().metadata_location
    changes = db.column(f"SELECT change FROM weir.refresh('{t}')")
    db.run(f"SELECT weir.approve('{t}')")
    assert sorted(changes) == ["dropped", "queued", "renamed"]
    assert t.load().metadata_location == before


def test_a_drop_takes_the_field_that_the_column_reads(db, tmp_name):
    t = Managed(db, tmp_name, "lake").create("id int, a text")
    with t.load().update_schema() as update:
        update.rename_column("a", "old")
    with t.load().update_schema() as update:
        update.add_column("a", StringType())
    db.run(f"ALTER FOREIGN TABLE {t} DROP a")
    assert t.fields() == [(1, "id", "int"), (3, "a", "string")]


def test_only_the_creator_or_a_steward_may_change_a_source(db, t):
    t.create("id int, note text")
    before, builder = t.load().metadata_location, db.session(db.builder)
    builder.run(t.statement("id int, note text", f"{t}_twin"))
    approve_unmasked(db, f"{t}_twin")
    builder.run(f"ALTER FOREIGN TABLE {t}_twin DROP note")
    own = Managed(db, f"{t}_own", t.server).create("id int, note text", by=builder)
    for statement in (
        f"ALTER FOREIGN TABLE {t} DROP note",
        f"ALTER FOREIGN TABLE {t}_twin OPTIONS (partition_by 'id')",
        f"SELECT weir.manage('{t}_twin')",
        f"ALTER FOREIGN TABLE {own} OPTIONS (SET table_name '{t}'), DROP note",
        f"ALTER FOREIGN TABLE {own} OPTIONS (SET table_name '{t}'); ALTER TABLE {own} DROP note",
    ):
        assert builder.error(statement).sqlstate == "42501", statement
    assert t.load().metadata_location == before

    builder.run(f"ALTER FOREIGN TABLE {own} DROP note")
    assert len(own.fields()) == 1
    history = f"SELECT role, detail FROM weir.history WHERE relation = 'public.{own}'"
    assert db.rows(f"{history} AND action = 'alter source'") == [(db.builder, "drop column note")]
    builder.run("SELECT weir.restrict_session()")
    assert builder.error(f"ALTER FOREIGN TABLE {own} ADD more int").sqlstate == "42501"
    assert builder.error(Managed(db, f"{t}_no", t.server).statement("id int")).sqlstate == "42501"


def test_create_if_missing_takes_over_no_table_even_for_a_steward(db, t):
    t.create("id int, note text")
    steward = db.session(db.role(f"steward_{t}", f"IN ROLE weir_steward, {db.builder}"))
    for session, twin in ((steward, f"{t}_a"), (db, f"{t}_b")):
        session.run(t.statement("id int, note text", twin))
        session.run(f"ALTER FOREIGN TABLE {twin} DROP note")
        assert len(t.fields()) == 2
    steward.run(f"SELECT weir.manage('{t}_a'); ALTER FOREIGN TABLE {t}_a DROP id")
    assert t.fields() == [(2, "note", "string")]


def test_only_a_steward_may_order_rows_by_a_masked_column(db, tmp_name):
    builder = db.session(db.builder)
    t = Managed(db, tmp_name).create("id int, email text, email_id int", by=builder)
    db.run(f"SELECT weir.classify('{t}', 'email', 'email')")
    for option in ("sort_by 'id, EMAIL'", "partition_by 'truncate(1, email)'"):
        assert builder.error(f"ALTER FOREIGN TABLE {t} OPTIONS ({option})").sqlstate == "42501"
    db.run(f"ALTER FOREIGN TABLE {t} OPTIONS (partition_by 'bucket(4, email)')")
    builder.run(f"ALTER FOREIGN TABLE {t} OPTIONS (sort_by 'email_id')")
    assert layout(t) == (["bucket[4](email)"], ["identity(email_id) ASC NULLS LAST"])


def test_a_restore_creates_and_changes_nothing():
    with Database() as db:
        kept = Managed(db, "kept", "lake").create("id int NOT NULL, a text", partition_by="id")
        Managed(db, "gone", "lake").create("id int")
        db.run("ALTER FOREIGN TABLE kept DROP a, ADD b int OPTIONS (column_name 'B')")
        db.cluster.run("pg_dump", "-f", db.directory / "dump.sql", db.name)
        db.catalog.drop_table((db.name, "gone"))
        with kept.load().update_spec() as update:
            update.remove_field("id")
        before, copy = kept.load().metadata_location, f"{db.name}_copy"
        db.run(f"CREATE DATABASE {copy}")
        try:
            db.cluster.run("psql", "-v", "ON_ERROR_STOP=1", "-f", db.directory / "dump.sql", copy)
            assert db.catalog.list_tables(db.name) == [(db.name, "kept")]
            assert kept.load().metadata_location == before
            with Session(db.cluster.connect(copy)) as restored:
                restored.run("SELECT weir.take_over(); ALTER FOREIGN TABLE kept ADD c int")
            assert [name for _, name, _ in kept.fields()] == ["id", "B", "c"]
        finally:
            db.run(f"DROP DATABASE {copy} WITH (FORCE)")
