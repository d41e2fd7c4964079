"""Importing and approving a whole ClickHouse database, with the odd objects that one has."""


def import_all(db):
    db.run(f"IMPORT FOREIGN SCHEMA {db.name} FROM SERVER events INTO clickhouse")
    return db.column("SELECT ftrelid::regclass::text FROM pg_foreign_table ORDER BY 1")


def test_odd_objects_do_not_stop_the_rest(db):
    said = []
    db.connection.add_notice_handler(lambda notice: said.append(notice.message_primary))
    db.clickhouse("CREATE TABLE a_set (k Int32) ENGINE Set")
    db.clickhouse("CREATE TABLE plain (k Int32) ENGINE Memory AS SELECT 1")
    db.clickhouse("CREATE VIEW asking AS SELECT k FROM plain WHERE k = {k:Int32}")
    assert import_all(db) == ["clickhouse.a_set", "clickhouse.plain"]
    db.run("SELECT weir.approve_schema('clickhouse')")
    assert any("asking" in text for text in said) and any("a_set" in text for text in said)
    assert db.rows("TABLE clickhouse.plain") == [(1,)]
    assert db.error("TABLE clickhouse.a_set").sqlstate == "42501"


def test_importing_again_adds_the_new_tables(db, source):
    statement = f"IMPORT FOREIGN SCHEMA {db.name} FROM SERVER %s INTO {source}"
    statement %= "lake" if source == "iceberg" else "events"
    for name in ("kept", "fresh"):
        db.table(name, "SELECT 1 AS n", sources=[source])
    db.run(f"DROP FOREIGN TABLE {source}.fresh")
    db.run(statement)
    db.same(f"TABLE {source}.kept")
    db.run(f"DROP FOREIGN TABLE {source}.fresh; CREATE TABLE {source}.fresh ()")
    assert db.error(statement).sqlstate == "42P07"
