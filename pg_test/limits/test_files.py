"""Iceberg's files, at and just past each limit, and small ones that claim to be vast."""

import gzip
import json
import os
import re
import struct
from pathlib import Path

import pyarrow as pa
import pytest
import zstandard

from damage import formats
from damage.formats import zigzag
from damage.lake import NAMES, variant_array
from damage.mutate import varint
from damage.run import cap_memory
from lake.writer import Table, column, list_of

ID = column(1, "id", "long")
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def db(module_db):
    """Setting aside what a file asks for would end this session."""
    cap_memory(module_db, 6 << 30)
    return module_db


@pytest.fixture
def table(db, tmp_name):
    def table(*fields):
        table = Table(f"{db.directory}/{tmp_name}", [ID, *fields], version=3)
        table.attach(db, tmp_name)
        return table

    return table


@pytest.fixture
def ask(db, tmp_name):
    def ask(columns="*", clause=""):
        db.run("SELECT weir.clear_cache()")
        return db.answer(f"SELECT {columns} FROM {tmp_name} {clause}")

    return ask


def refused(answer, sqlstate, words):
    assert answer.sqlstate == sqlstate and words in answer.message, answer


def rewrite(table, rows, change, **options):
    """`change` edits the footer, and returns the body with any bytes to replace the footer."""
    options |= {"compression": "none", "store_schema": False, "data_page_version": "1.0"}
    file = table.data(rows, metrics=False, **options)
    body, footer = formats.split_parquet(Path(file.path).read_bytes())
    body, encoded = change(body, footer)
    content = formats.join_parquet(body, encoded or formats.thrift(footer))
    Path(file.path).write_bytes(content)
    table.manifests.clear()
    count = sum(group[3] for group in footer[4])
    table.commit(file.but(file_size_in_bytes=len(content), record_count=count))


def test_the_size_of_metadata(table, ask):
    table = table()
    padding = gzip.compress(b" " * MEGABYTE) * 511
    for extra in (0, 1):
        # Damage right at the start spares the time that parsing so much would take.
        table.put(
            table.metadata_path,
            gzip.compress(b"?") + padding + gzip.compress(bytes(MEGABYTE - 1 + extra)),
        )
        refused(ask(), *(("54000", "512 MB") if extra else ("XX001", "not valid JSON")))
    os.truncate(table.metadata_path, 512 * MEGABYTE + 1)
    refused(ask(), "54000", "512 MB")


def record(*types, ids=()):
    ids = [*ids, *range(len(types))]
    return {
        "type": "record",
        "fields": [{"field-id": i, "type": t} for i, t in zip(ids, types, strict=False)],
    }


def array(items):
    return {"type": "array", "items": items}


def zeros(megabytes):
    return zstandard.compress(bytes(MEGABYTE)) * megabytes


def one_long_path(megabytes):
    return 1, zstandard.compress(zigzag(megabytes * MEGABYTE)) + zeros(megabytes)


PATH = record("string", ids=[500])
AVRO = {
    "zstd": (PATH, [(1, zeros(20_000))], "zstandard", "54000", "512 MB"),
    "snappy": (PATH, [(1, varint(2**32 - 1) + bytes(9))], "snappy", "54000", "512 MB"),
    "many blocks": (
        record("bytes", {"type": "fixed", "name": "f", "size": 0}, ids=[0, 500]),
        [one_long_path(16)] * 2000,
        "zstandard",
        "54000",
        "512 MB",
    ),
    "entries at the limit": (PATH, [(4_000_000, b"\1" * 4_000_001)], "null", "XX001", "corrupt"),
    "entries": (PATH, [(4_000_001, b"\1" * 4_000_001)], "null", "54000", "4000000 entries"),
    "items of no size": (
        record(array(array("null"))),
        [(1, zigzag(100_000) + (zigzag(100_000) + b"\0") * 100_000 + bytes(100_000))],
        "null",
        "XX001",
        "corrupt",
    ),
    "fields of no size": (
        record(array(record("long", *["null"] * 20_000))),
        [(1, zigzag(MEGABYTE) + bytes(MEGABYTE + 1))],
        "null",
        "XX001",
        "corrupt",
    ),
}


@pytest.mark.parametrize("name", AVRO)
def test_avro_that_expands(table, ask, name):
    schema, blocks, codec, *refusal = AVRO[name]
    table = table()
    table.commit()
    table.put(table.snapshots[-1]["manifest-list"], formats.avro(schema, blocks, codec))
    refused(ask(), *refusal)


def test_the_depth_of_types(db, table, ask):
    type, value, arrow = "long", 7, pa.int64()
    for id in range(100):
        type, value, arrow = list_of(10 + id, type), [value], pa.list_(arrow)
    table = table(column(2, "deep", type))
    rows = pa.table({"id": [1], "deep": pa.array([value], arrow)})
    table.commit(table.data(rows, metrics=False, store_schema=False))
    assert ask("deep").rows == [(json.dumps(value),)]
    table.evolve(ID, column(2, "deep", list_of(9, type)))
    refused(ask("id"), "54000", "100 deep")


def test_the_depth_of_a_parquet_schema(table, ask):
    def nested(depth):
        def change(body, footer):
            footer[2][0][5] += 1
            footer[2] += [{3: 0, 4: b"g", 5: int(left > 0)} for left in reversed(range(depth))]
            return body, None

        rewrite(table, pa.table({"id": [1]}), change)
        return ask()

    table = table()
    assert nested(250).rows == [("1",)]
    for depth in (251, 100_000):
        refused(nested(depth), "54000", "250 deep")


@pytest.mark.parametrize("declared_type", [9, 6], ids=["a list", "a number"])
def test_a_footer_that_counts_more_than_it_holds(table, ask, declared_type):
    schema = b"\x15\x02" + bytes([0x10 | declared_type, 0xFC]) + varint(2**31 - 1) + b"\0"
    rewrite(table(), pa.table({"id": [1]}), lambda body, _: (body, schema))
    refused(ask(), "XX001", "footer is corrupt")


def test_the_number_of_row_groups(table, ask):
    def repeated(count):
        def change(body, footer):
            group = {id: footer[4][0][id] for id in (1, 2, 3)}
            group[1] = [{2: 0, 3: {id: group[1][0][3][id] for id in (1, 2, 4, 5, 6, 7, 9)}}]
            footer[4] = [group]
            one = b"\xfc\x01" + formats.thrift(group)
            footer[4] *= count
            many = b"\xfc" + varint(count) + one[2:] * count
            return body, formats.thrift(footer | {4: [group]}).replace(one, many)

        rewrite(table, pa.table({"id": [1]}), change, use_dictionary=False)
        return ask(clause="LIMIT 1")

    table = table()
    assert repeated(2**15).rows == [("1",)]
    refused(repeated(2**15 + 1), "54000", "32768 row groups")


def test_the_rows_and_bytes_of_a_row_group(table, ask):
    def claiming(rows, width):
        def change(body, footer):
            footer[4][0][3], footer[2][2][2] = rows, width
            return body, None

        rewrite(table, pa.table({"id": [1], "f": pa.array([b"ab"], pa.binary(2))}), change)

    table = table(column(2, "f", "binary"))
    # At a limit, the file gets as far as being found short.
    claiming(2**28, 2)
    refused(ask("max(length(f))"), "XX001", "corrupt")
    claiming(2**28 + 1, 2)
    refused(ask("max(length(f))"), "54000", "268435456 rows")
    claiming(2**12, 2**20)
    refused(ask("max(length(f))"), "XX001", "corrupt")
    claiming(2**12 + 1, 2**20)
    refused(ask("max(length(f))"), "54000", "4 GB")


def delta_header(count):
    return varint(128) + varint(4) + varint(count) + b"\0"


LEVELS = struct.pack("<I", 2) + b"\x02\x01"
PAGES = {
    "dictionary": (None, lambda header, data: header[7].update({1: 2**31 - 1}) or data),
    "lengths": ("DELTA_LENGTH_BYTE_ARRAY", lambda *_: LEVELS + delta_header(2**40)),
    "prefixes": ("DELTA_BYTE_ARRAY", lambda *_: LEVELS + delta_header(2**40)),
    "suffixes": ("DELTA_BYTE_ARRAY", lambda *_: LEVELS + delta_header(1) + delta_header(2**40)),
}


@pytest.mark.parametrize("name", PAGES)
def test_a_page_that_counts_more_than_it_holds(table, ask, name):
    encoding, damage = PAGES[name]

    def change(body, footer):
        chunk = footer[4][0][1][1][3]
        (header, data), *rest = formats.take_pages(body, chunk)
        data = damage(header, data)
        header[2] = header[3] = len(data)
        return formats.put_pages(body, chunk, [(header, data), *rest]), None

    options = {"use_dictionary": False, "column_encoding": {"b": encoding}} if encoding else {}
    rewrite(table(column(2, "b", "binary")), pa.table({"id": [1], "b": [b"x"]}), change, **options)
    refused(ask(), "XX001", 'column "b" is corrupt')


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("count", [1, 2, 33, 129, 130, 3000])
def test_sound_delta_pages_pass(table, ask, version, count):
    table = table(column(2, "l", list_of(3, "string")))
    lists = [[str(7**n % 10 ** (n % 40))] if n % 9 != 8 else [] for n in range(count)]
    encodings = {"use_dictionary": False, "column_encoding": {"l.list.element": "DELTA_BYTE_ARRAY"}}
    rows = pa.table({"id": range(count), "l": lists})
    table.commit(table.data(rows, data_page_version=version, **encodings))
    assert sorted(ask("l").rows) == sorted((f"{{{''.join(each)}}}",) for each in lists)


def peak_megabytes(session):
    status = Path(f"/proc/{session.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def with_page(table, codec, content, declared):
    """Gives the binary column `b` one value, whose page has this content."""

    def change(body, footer):
        chunk = footer[4][0][1][1][3]
        [(header, _)] = formats.take_pages(body, chunk)
        chunk[4], header[2], header[3] = codec, declared, len(content)
        return formats.put_pages(body, chunk, [(header, content)]), None

    rewrite(table, pa.table({"id": [1], "b": [b"x"]}), change, use_dictionary=False)


def streamed(codec):
    stream = pa.BufferOutputStream()
    with pa.CompressedOutputStream(stream, codec) as compressing:
        for _ in range(400):
            compressing.write(bytes(MEGABYTE))
    return stream.getvalue().to_pybytes()


EXPANDING = {
    "snappy": (1, lambda: pa.compress(bytes(400 * MEGABYTE), "snappy", asbytes=True)),
    "gzip": (2, lambda: gzip.compress(bytes(MEGABYTE)) * 400),
    "brotli": (4, lambda: streamed("brotli")),
    "lz4 frames": (5, lambda: streamed("lz4")),
    "zstd": (6, lambda: zeros(400)),
    "lz4": (7, lambda: pa.compress(bytes(400 * MEGABYTE), "lz4_raw", asbytes=True)),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_page_that_expands_past_its_declared_size(db, table, tmp_name, name):
    codec, content = EXPANDING[name]
    with_page(table(column(2, "b", "binary")), codec, content(), declared=1000)
    with db.session() as session:
        refused(session.answer(f"TABLE {tmp_name}"), "XX001", 'column "b" is corrupt')
        assert peak_megabytes(session) < 250


@pytest.mark.parametrize("codec", [5, 7])
def test_a_bare_lz4_block_passes_under_either_name(table, ask, codec):
    frame_mark = b"\x04\x22\x4d\x18"
    page = LEVELS + struct.pack("<I", 4) + frame_mark
    content = pa.compress(page, "lz4_raw", asbytes=True)
    with_page(table(column(2, "b", "binary")), codec, content, len(page))
    assert ask("b").rows == [(f"\\x{frame_mark.hex()}",)]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["gzip", "brotli"])
def test_sound_pages_pass_when_some_are_skipped(table, ask, codec, version):
    texts = [None if n % 7 == 0 or 900 < n < 1500 else str(n // 3) * 5 for n in range(3000)]
    table = table(column(2, "s", "string"), column(3, "l", list_of(4, "string")))
    rows = pa.table({"id": range(3000), "s": texts, "l": [[text] for text in texts]})
    small = {"data_page_size": 500, "write_batch_size": 50, "dictionary_pagesize_limit": 2000}
    options = {"compression": codec, "data_page_version": version, "write_page_checksum": True}
    table.commit(table.data(rows, **small, **options))
    for wanted in (range(3000), [5, 1000, 2998]):
        answer = ask("s, l[1]", f"WHERE id + 0 = ANY ('{{{str(list(wanted))[1:-1]}}}') ORDER BY id")
        assert answer.rows == [(texts[n], texts[n]) for n in wanted]


def test_the_size_of_a_value(db, table, tmp_name):
    # With its header of four bytes, this is 1 GB.
    size = 1024 * MEGABYTE - 4
    start = LEVELS + struct.pack("<I", size)
    content = gzip.compress(start + bytes(MEGABYTE - 4)) + gzip.compress(bytes(MEGABYTE)) * 1023
    with_page(table(column(2, "b", "binary")), 2, content, len(start) + size)
    with db.session() as session:
        refused(session.answer(f"TABLE {tmp_name}"), "54000", "more than 1 GB")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM (SELECT s FROM {} OFFSET 0) t WHERE pg_column_size(s) > random()",
        "SELECT count(*) FROM {} WHERE bytes_plus(s, id) > 0",
    ],
    ids=["returned", "arguments"],
)
def test_large_values_become_datums_a_few_at_a_time(db, table, tmp_name, query):
    table = table(column(2, "s", "string"))
    shared = pa.DictionaryArray.from_arrays([0] * 500, ["x" * MEGABYTE])
    rows = pa.table({"id": range(500), "s": shared})
    table.commit(
        table.data(rows, metrics=False, store_schema=False, dictionary_pagesize_limit=2**30)
    )
    with db.session() as session:
        session.run(
            "CREATE OR REPLACE FUNCTION bytes_plus(text, int8) RETURNS int8 IMMUTABLE"
            " LANGUAGE plpgsql AS 'BEGIN RETURN octet_length($1) + $2; END'"
        )
        assert session.value(query.format(tmp_name)) == 500
        assert peak_megabytes(session) < 250


def test_the_size_of_a_footer(table, ask):
    table, length = table(), 512 * MEGABYTE + 1
    file = table.data(pa.table({"id": [1]}), metrics=False)
    os.truncate(file.path, length + 4)
    with Path(file.path).open("ab") as sparse:
        sparse.write(struct.pack("<I", length) + b"PAR1")
    table.commit(file.but(file_size_in_bytes=length + 12))
    refused(ask(), "54000", "512 MB")


def test_the_number_of_equality_deletes(table, ask):
    table = table()
    table.commit(table.data(pa.table({"id": [1, 2]})))
    deletes = table.equality_deletes(pa.table({"id": [1]}))
    table.commit(deletes.but(record_count=50_000_000))
    assert ask().rows == [("2",)]
    table.commit(deletes)
    refused(ask(), "54000", "50000000 equality deletes")


@pytest.fixture
def variant(table, ask):
    table = table(column(2, "v", "variant"))

    def variant(value, columns="v", names=NAMES):
        table.manifests.clear()
        rows = pa.table({"id": [1], "v": [{"metadata": names, "value": value}]})
        table.commit(table.data(rows, metrics=False))
        return ask(columns)

    return variant


def in_arrays(value, depth):
    return in_arrays(variant_array(value), depth - 1) if depth else value


def test_the_depth_of_a_variant(variant, ask):
    assert variant(in_arrays(b"\0", 100)).rows == [("[" * 100 + "null" + "]" * 100,)]
    refused(variant(in_arrays(b"\0", 101)), "54000", "more than 100 levels")
    assert 'column "v"' in ask("v").message
    for use in ("v ->> 'a'", "v ? 'a'", "jsonb_typeof(v)"):
        refused(ask(use), "54000", "more than 100 levels")
    assert ask("v", "WHERE id + 0 = 2").rows == []


def test_a_variant_whose_parts_overlap(variant, ask):
    doubling = b"\0"
    for _ in range(100):
        # Both elements start at the same place.
        doubling = b"\x07\x02" + struct.pack("<3H", 0, 0, len(doubling)) + doubling
    refused(variant(doubling), "22021", 'column "v"')
    assert ask("v ->> 'a'").sqlstate == "22P05"


def test_the_size_of_a_variant(variant):
    def with_key(size):
        names = b"\xc1" + struct.pack("<3I", 1, 0, size) + b"k" * size
        objects = variant_array(*[b"\x02\x01\x00\x00\x01\x00"] * 255)
        return variant(objects, "jsonb_array_length(v)", names)

    longest = (256 * MEGABYTE - 1) // 255 - len('{"":null},')
    assert with_key(longest).rows == [("255",)]
    refused(with_key(longest + 1), "54000", "more than 256 MB")


def test_the_depth_of_a_masked_value(db, variant, tmp_name):
    def masked(arrays):
        """The object with the key `a` is one level, and the text another."""
        member = in_arrays(b"\x09hi", arrays)
        return variant(b"\x02\x01\x00\x00" + bytes([len(member)]) + member).rows[0][0]

    db.run("SELECT weir.classify($1, 'v.a', 'user_id')", [tmp_name])
    assert re.fullmatch(r'{"a": \[{30}"[0-9a-f]{32}"\]{30}}', masked(30))
    assert masked(31) == '{"a": ' + "[" * 31 + "null" + "]" * 31 + "}"


def test_a_join_does_not_copy_a_text_for_each_row_that_shares_it(db, table, tmp_name):
    count, lengths = 300_000, (2000, 2001)
    texts = pa.array(["x" * length for length in lengths])
    shared = pa.DictionaryArray.from_arrays([n % 2 for n in range(count)], texts)
    table = table(column(2, "s", "string"))
    table.commit(table.data(pa.table({"id": range(count), "s": shared}), metrics=False))
    query = f"""SELECT sum(octet_length(a.s) * octet_length(b.s) + (a.s < b.s)::int)
        FROM {tmp_name} a JOIN {tmp_name} b USING (id)"""
    with db.session() as session:
        assert session.value(query) == count // 2 * sum(length**2 for length in lengths)
        assert peak_megabytes(session) < 300
