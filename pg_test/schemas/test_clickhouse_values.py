"""ClickHouse columns whose NULLs, or whose neighbours' bytes, could spoil an answer."""

import pytest

from rig import clickhouse


@pytest.mark.parametrize("stored", ["Variant(Int64, String)", "Dynamic"])
def test_a_variant_s_null_is_null(module_db, tmp_name, stored):
    db, table = module_db, f"clickhouse.{tmp_name}"
    clickhouse.query(
        f"CREATE TABLE {tmp_name} (id Int32, v {stored}) ENGINE Memory",
        database=db.clickhouse_database,
        allow_experimental_variant_type="1",
        allow_experimental_dynamic_type="1",
    )
    db.clickhouse(f"INSERT INTO {tmp_name} VALUES (1, 1), (2, NULL), (3, 'a')")
    db.import_table("clickhouse", tmp_name)
    db.run(f"CREATE TABLE heap.{tmp_name} (id int, v jsonb)")
    db.run(f"""INSERT INTO heap.{tmp_name} VALUES (1, '1'), (2, NULL), (3, '"a"')""")
    for query in (
        f"SELECT count(v), count(v) FILTER (WHERE id > 1) FROM {table}",
        f"SELECT id, count(v) OVER (ORDER BY id) FROM {table}",
        f"SELECT id, v, v IS NULL, coalesce(v, '0') FROM {table}",
        f"SELECT count(b.v) FROM {table} a LEFT JOIN {table} b ON a.id = b.id + 1",
    ):
        db.same(query, plan="any")


def test_a_bad_byte_spoils_only_its_own_member(module_db):
    db = module_db
    db.clickhouse("CREATE TABLE bytes (m Map(String, String)) ENGINE Memory")
    db.clickhouse(r"INSERT INTO bytes SELECT map('bad', 'x\xff', 'other', 'ok', 'k\xfe', 'z\0')")
    db.import_table("clickhouse", "bytes")
    db.run("""CREATE TABLE heap.bytes AS SELECT '{"bad": "", "other": "ok"}'::jsonb AS m""")
    query = "SELECT m->'other', m->>'other', m ? 'bad', m->'none' FROM clickhouse.bytes"
    db.same(query, pushdowns=["on"])
    # Postgres itself would need the whole map.
    with db.trial({"weir.pushdown": "off"}):
        assert db.answer(query).sqlstate == "22021"
    for value in ("m", "m->'bad'", "m->>'bad'"):
        assert db.error(f"SELECT {value} FROM clickhouse.bytes").sqlstate in ("22021", "22P05")
