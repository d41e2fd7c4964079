"""No change of a type gives the values that a source holds another meaning."""

import pytest

from rig.database import approve_unmasked


@pytest.fixture(scope="module")
def owner(module_db):
    """An ordinary role's session, with a parent that has its rows in the lake."""
    db, role = module_db, module_db.role("owner")
    db.run(f"GRANT USAGE ON FOREIGN SERVER local_lake TO {role}")
    db.run(f"GRANT CREATE ON SCHEMA public TO {role}")
    owner = db.session(role)
    owner.run("""
        CREATE TYPE state AS ENUM ('open', 'closed');
        CREATE TYPE size AS ENUM ('s', 'm');
        CREATE TYPE unused AS ENUM ('a');
        CREATE TYPE sizes AS RANGE (subtype = size);
        CREATE DOMAIN fit AS sizes;
        CREATE TYPE pair AS (a int, b fit);
        CREATE TABLE place (x int, y int);
        CREATE DOMAIN seven AS int DEFAULT 7;
        CREATE DOMAIN given AS int NOT NULL;
        CREATE DOMAIN also_given AS given;
        CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE t (id int, s state, p pair[], spot place, at timestamp(3), ats timestamptz[],
                        span interval, host inet, code varchar(5), u unused)
          PARTITION BY RANGE (id);
        ALTER TABLE t DROP u;
        CREATE FOREIGN TABLE old PARTITION OF t DEFAULT SERVER local_lake
          OPTIONS (create_if_missing 'true')""")
    approve_unmasked(db, "old")
    owner.run("INSERT INTO t (id, s, at) VALUES (1, 'open', '2020-01-01 00:00:00.123')")
    return owner


@pytest.mark.parametrize(
    "change",
    [
        "TYPE state RENAME VALUE 'open' TO 'new'",
        "TYPE size RENAME VALUE 's' TO 'small'",
        "TYPE pair DROP ATTRIBUTE a, ADD ATTRIBUTE c int",
        "TYPE pair ALTER ATTRIBUTE a TYPE text",
        "TABLE place ADD z int",
        "TABLE t ADD n seven",
        "TABLE t ADD n also_given",
        "TABLE t ALTER at TYPE timestamp(0)",
        "TABLE t ALTER ats TYPE timestamptz(3)[]",
        "TABLE t ALTER span TYPE interval day",
        "TABLE t ALTER span TYPE text",
        "TABLE t ALTER host TYPE text",
        "TABLE t ALTER code TYPE char(5)",
    ],
)
def test_a_change_that_stored_rows_would_miss_is_refused(owner, change):
    with owner.trial():
        error = owner.error(f"ALTER {change}")
    assert error.sqlstate == "0A000" and error.diag.message_hint


@pytest.mark.parametrize(
    "change",
    [
        "TYPE state ADD VALUE 'new' BEFORE 'open'",
        "TYPE state RENAME TO status",
        "TYPE unused RENAME VALUE 'a' TO 'b'",
        "TYPE pair RENAME ATTRIBUTE a TO first",
        "TABLE t ADD n positive",
        "TABLE t ADD n int; ALTER TABLE t ALTER n TYPE seven",
        "TABLE t ALTER at TYPE timestamp(5)",
        "TABLE t ALTER at TYPE timestamp",
        "TABLE t ALTER s TYPE text; ALTER TYPE state RENAME VALUE 'open' TO 'new'",
    ],
)
def test_a_harmless_change_keeps_the_values(owner, change):
    with owner.trial():
        owner.run(f"ALTER {change}")
        assert owner.rows("SELECT s::text, at::text FROM t") == [
            ("open", "2020-01-01 00:00:00.123")
        ]
