"""Who stays a raw reader of a governed table across a restore and an update from 0.1.0."""

from pathlib import Path

import pytest

from governed import classify
from releases.fixture import offered
from rig import postgres
from rig.database import Database
from rig.session import Session

TABLES = """
CREATE TABLE t (id int, email text) PARTITION BY LIST (id);
CREATE TABLE part PARTITION OF t DEFAULT;
INSERT INTO t SELECT generate_series(1, 100);
CREATE ROLE app; CREATE ROLE of_part; CREATE ROLE later;
GRANT SELECT ON t TO app; GRANT SELECT ON part TO of_part"""
HELD = """
SELECT has_column_privilege('app', 't', 'email', 'SELECT'),
       has_column_privilege('of_part', 'part', 'email', 'SELECT'),
       has_column_privilege('later', 't', 'id', 'SELECT'),
       has_column_privilege('later', 't', 'email', 'SELECT')"""
NARROWED = [(True, True, True, False)]


@pytest.fixture
def cluster():
    with postgres.temporary_cluster(shared_preload_libraries="") as cluster:
        yield cluster


def held_after_a_restore(cluster, database):
    dump = cluster.directory / "dump"
    cluster.run("pg_dump", "-Fc", "-f", dump, database)
    cluster.run("createdb", "restored")
    cluster.run("pg_restore", "-d", "restored", dump)
    with Session(cluster.connect("restored")) as session:
        return session.rows(HELD)


def test_without_preloading_and_after_a_restore(cluster):
    with Database(cluster) as db:
        db.run(f"{TABLES}; SELECT weir.govern('t')")
        classify(db, "t", {"email": "email"})
        db.session().run("GRANT SELECT ON t TO later")
        assert db.rows(HELD) == held_after_a_restore(cluster, db.name) == NARROWED


def test_an_update_keeps_a_partition_s_readers_and_names_later_grantees(cluster):
    script = Path(__file__).parents[1] / "releases" / "0.1.0.sql"
    with offered("0.1.0", script.read_text()), Session(cluster.connect()) as session:
        session.run(f"CREATE EXTENSION weir VERSION '0.1.0'; {TABLES}")
        # As 0.1.0's weir.govern and weir.approve left it: today's library cannot run those.
        session.run("""
            INSERT INTO weir.tables (relation, status, identity, classified, generated_filter)
              VALUES ('t', 'approved', '', 2, 'true');
            INSERT INTO weir.classification
              (relation, attname, identity, remote_name, remote_type,
               class, mask, scopes_rows, status)
              VALUES ('t', 'id', 'id', 'id', '', 'none', 'none', false, 'approved'),
                     ('t', 'email', 'email', 'email', '', 'email', 'redact', false, 'approved');
            CREATE POLICY weir_raw_readers ON t TO app, postgres USING (true);
            GRANT SELECT ON t TO later""")
        session.run("ALTER EXTENSION weir UPDATE")
        assert any("still read it unmasked" in notice for notice in session.notices)
        session.run("SELECT weir.govern('t')")
        assert session.rows(HELD) == held_after_a_restore(cluster, "postgres") == NARROWED
