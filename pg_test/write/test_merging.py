"""An INSERT into a ClickHouse table that merges rows never changes what the role cannot see."""

import pytest
from psycopg.errors import InsufficientPrivilege

from governed import classify
from rig import clickhouse

COLUMNS = "(id Int32, tenant String, n Nullable(Int8), sign Int8 DEFAULT 1, v UInt8 DEFAULT 1)"
ENGINES = [
    "ReplacingMergeTree",
    *(["CoalescingMergeTree"] if clickhouse.RELEASE != "24.8" else []),
    "SummingMergeTree(sign)",
    "CollapsingMergeTree(sign)",
    "VersionedCollapsingMergeTree(sign, v)",
    "AggregatingMergeTree",
]


@pytest.fixture(scope="module")
def acme(module_db):
    role = module_db.role("acme")
    module_db.run(f"SELECT weir.grant_rows('{role}', 'tenant', 'acme')")
    module_db.run(f"GRANT USAGE ON SCHEMA clickhouse TO {role}")
    module_db.run("SELECT weir.grant_all_rows(current_user::regrole, 'tenant')")
    session = module_db.session(role)
    session.role = role
    return session


def create(db, name, engine):
    setting = (
        " SETTINGS allow_dimensions_outside_sorting_key = 1" if "Aggregating" in engine else ""
    )
    known = (
        "SELECT name FROM system.merge_tree_settings WHERE name LIKE 'allow_dimensions_outside%'"
    )
    db.clickhouse(
        f"CREATE TABLE {name} {COLUMNS} ENGINE {engine}{setting if db.clickhouse(known) else ''}"
    )


def expose(db, name, **classes):
    db.import_table("clickhouse", name)
    classify(db, f"clickhouse.{name}", classes)
    db.run(f"GRANT SELECT, INSERT ON clickhouse.{name} TO PUBLIC")
    return f"INSERT INTO clickhouse.{name} (id, tenant) VALUES (1, 'acme')"


def refusal(session, statement):
    error = session.error(statement)
    assert error.sqlstate == "42501" and "may replace or change others" in str(error)
    return str(error)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_scoped_role_needs_its_scope_in_the_key(module_db, acme, tmp_name, engine):
    db = module_db
    for name, key in ((tmp_name, "id"), (f"{tmp_name}_keyed", "(tenant, id)")):
        create(db, name, f"{engine} ORDER BY {key}")
        db.clickhouse(f"INSERT INTO {name} (id, tenant, n) VALUES (1, 'bolt', 7)")
        insert = expose(db, name, tenant="tenant")
        if key == "id":
            assert '"tenant"' in refusal(acme, insert)
            copying = acme.connection.cursor().copy(f"COPY clickhouse.{name} FROM STDIN")
            with pytest.raises(InsufficientPrivilege, match="may replace"), copying as copy:
                copy.write("1\tacme\t1\t1\t1\n")
        else:
            acme.run(insert)
            assert acme.rows(f"SELECT id, n FROM clickhouse.{name}") == [(1, None)]
        assert db.clickhouse(f"SELECT n FROM {name} FINAL WHERE tenant = 'bolt'") == "7\n"
        db.run(insert)


@pytest.mark.parametrize(
    ("engine", "is_safe"),
    [
        ("MergeTree ORDER BY id", True),
        ("ReplacingMergeTree ORDER BY (lower(tenant), id)", False),
        ("ReplacingMergeTree PARTITION BY tenant ORDER BY id", False),
        ("EmbeddedRocksDB PRIMARY KEY id", False),
        ("Join(ANY, LEFT, id)", False),
    ],
)
def test_only_the_column_itself_in_the_key_counts(module_db, acme, tmp_name, engine, is_safe):
    create(module_db, tmp_name, engine)
    insert = expose(module_db, tmp_name, tenant="tenant")
    acme.run(insert) if is_safe else refusal(acme, insert)


def test_so_does_a_row_policy(module_db, acme, tmp_name):
    db = module_db
    create(db, tmp_name, "ReplacingMergeTree ORDER BY id")
    insert = expose(db, tmp_name)
    policy = f"SELECT weir.create_row_policy('own', 'clickhouse.{tmp_name}', '{acme.role}', $1)"
    db.run(policy, ["tenant = 'acme'"])
    refusal(acme, insert)
    db.run(f"SELECT weir.drop_row_policy('own', 'clickhouse.{tmp_name}')")
    db.run(policy, ["id < 5"])
    acme.run(insert)


@pytest.mark.parametrize("key", ["id", "(tenant, id)"])
@pytest.mark.parametrize("way", ["Buffer", "view", "source of a view"])
def test_a_table_behind_another_counts(module_db, acme, tmp_name, way, key):
    db, behind = module_db, f"{tmp_name}_behind"
    create(db, behind, f"ReplacingMergeTree ORDER BY {key}")
    if way == "Buffer":
        create(db, tmp_name, f"Buffer({db.name}, {behind}, 1, 0, 0, 0, 0, 0, 0)")
    else:
        source, view = (f"{tmp_name}_other", tmp_name)[:: 1 if way == "view" else -1]
        create(db, source, "MergeTree ORDER BY id")
        db.clickhouse(f"CREATE MATERIALIZED VIEW {view} TO {behind} AS SELECT * FROM {source}")
    insert = expose(db, tmp_name, tenant="tenant")
    if key == "id":
        assert behind in refusal(acme, insert)
    else:
        acme.run(insert)


@pytest.mark.parametrize(
    ("target", "query", "is_safe"),
    [
        ("ReplacingMergeTree ORDER BY (tenant, id)", "id, toString(id) AS tenant", False),
        ("SummingMergeTree ORDER BY (tenant, id)", "id, tenant, sign", True),
        ("SummingMergeTree ORDER BY id", "id, tenant, sign", False),
        ("SummingMergeTree ORDER BY id", "id, sign", True),
    ],
)
def test_what_a_view_makes_of_the_new_rows(module_db, acme, tmp_name, target, query, is_safe):
    db = module_db
    create(db, tmp_name, "MergeTree ORDER BY id")
    db.clickhouse(
        f"CREATE MATERIALIZED VIEW {tmp_name}_view ENGINE {target}"
        f" AS SELECT {query} FROM {tmp_name}"
    )
    insert = expose(db, tmp_name, tenant="tenant")
    acme.run(insert) if is_safe else refusal(acme, insert)


def test_masked_and_denied_columns_are_not_replaced(module_db, acme, tmp_name):
    db, table = module_db, f"clickhouse.{tmp_name}"
    create(db, tmp_name, "ReplacingMergeTree ORDER BY id")
    insert = expose(db, tmp_name, n="secret")
    assert '"n"' in refusal(acme, insert)
    db.run(f"SELECT weir.grant_pii('{acme.role}', 'secret', '1 hour', 'loading')")
    revealed = f"SELECT weir.reveal('loading'); {insert}"
    acme.run(revealed)
    db.run(f"SELECT weir.deny('{table}', 'v')")
    assert '"v"' in refusal(acme, revealed)
    db.run(f"ALTER FOREIGN TABLE {table} DROP v")
    assert '"v"' in refusal(acme, revealed)
