"""A model stores each number as its query gives it, or fails and names the column."""

from collections import Counter
from decimal import Decimal

import pytest

from models.pipeline import Source, define, event, failure, run, stored
from rig.database import approve_unmasked

APPEND = {"mode": "append", "cursor_column": "id"}


@pytest.mark.parametrize(
    "value", ["extract(julian FROM ts)", "numeric_div(amount, 8)", "extract(epoch FROM ts)"]
)
def test_no_function_has_more_digits_than_its_column(db, model, heap, value):
    heap.insert(event(1, 27))
    query = f"SELECT {value} AS n FROM {heap.table}"
    define(db, model, query)
    run(db, model)
    assert stored(db, model) == Counter(db.rows(query))


@pytest.mark.parametrize("options", [{}, APPEND], ids=["replace", "append"])
@pytest.mark.parametrize("is_approved", [False, True])
def test_a_source_column_that_gains_digits(db, model, heap, options, is_approved):
    """On an approved table, it is a column that awaits review."""
    define(db, model, f"TABLE {heap.table}", **options)
    if is_approved:
        approve_unmasked(db, model)
    db.run(f"ALTER TABLE {heap.table} ADD fee numeric(9,2), ADD units int")
    heap.insert((*event(1, 1), "0.12", 1))
    run(db, model)
    db.run(f"""ALTER TABLE {heap.table}
        ALTER fee TYPE numeric(9,4), ALTER units TYPE bigint, ADD extra int""")
    heap.insert((*event(2, 2), "0.1234", 5_000_000_000 * (not options)))
    if options:
        assert 'column "fee" is stored as numeric(9,2)' in str(failure(db, model))
    run(db, model, f", full_refresh => {bool(options)}")
    db.run("SELECT weir.approve($1)", [model])
    assert stored(db, model, "fee, units") == heap.rows("fee, units")


def test_a_clickhouse_column_that_gains_digits_stops_the_run(db, model, tmp_name):
    source = Source(db, "clickhouse", tmp_name)
    define(db, model, f"TABLE {source.table}", retries=0, **APPEND)
    db.clickhouse(f"ALTER TABLE {source.base} MODIFY COLUMN amount Decimal(14, 4)")
    source.insert(event(1, 1, "0.1234"))
    assert '"amount"' in str(failure(db, model))


def test_a_remote_sum_with_more_digits_than_its_foreign_table_declares(db, model, tmp_name):
    source = Source(db, "remote", tmp_name)
    source.insert(event(1, 1, "0.12"))
    define(db, model, f"SELECT sum(amount) AS total FROM {source.table}", retries=0)
    run(db, model)
    db.run(f"ALTER TABLE {source.base} ALTER amount TYPE numeric(12,4)")
    source.insert(event(2, 2, "0.1234"))
    assert 'column "total" does not fit numeric(38,2)' in str(failure(db, model))
    assert stored(db, model) == Counter([(Decimal("0.12"),)])
