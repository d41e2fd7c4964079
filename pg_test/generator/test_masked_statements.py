"""A quick run of the statements over masked tables. `make fuzz ARGS=--masked` is the long one."""

import pytest

from generator import compare_masked

BATCH = 200


@pytest.fixture(scope="module")
def comparer():
    with compare_masked.comparer() as ready:
        yield ready


@pytest.mark.parametrize("first", range(0, 600, BATCH))
def test_16_each_is_refused_or_equals_its_copy(comparer, first):
    comparer.counts.clear()
    for seed in range(first, first + BATCH):
        if report := comparer.check(seed):
            pytest.fail(report, pytrace=False)
    assert len(comparer.counts) == 4
    assert min(comparer.counts.values()) >= BATCH / 20, comparer.counts
