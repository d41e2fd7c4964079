"""Ctrl-C, termination and timeouts stop a query wherever it is, and leave nothing behind."""

import threading
import time
from pathlib import Path

import pytest

from interrupts import POINTS, WAYS, interrupt, staged
from lake.proxy import FAULTS
from rig.daemon import wait_until
from rig.usage import descriptors, is_idle, usage_of


@pytest.fixture(scope="module")
def scene(module_db):
    with staged(module_db) as scene:
        yield scene


EVERY_WAY = ["join", "ClickHouse query", "stalled store", "stalled ClickHouse", "stalled upload"]
CASES = [
    (name, way)
    for at, name in enumerate(POINTS)
    for way in (WAYS if name in EVERY_WAY else [WAYS[at % len(WAYS)]])
]


@pytest.mark.parametrize(("point", "way"), CASES)
def test_an_interrupt_stops_all_work(scene, point, way):
    """The bounds leave room for a loaded machine. The benchmark `cancel` has the tight ones."""
    delays = interrupt(scene, POINTS[point], way, after_seconds=0.3)
    assert delays.answer_ms < 5000
    assert delays.remote_ms < 6000
    assert delays.idle_ms < 20_000


def terminate_with_files(scene, count, fault):
    """Gives the fault to each removal. Returns how many seconds the process then lasted."""
    with scene.db.session() as session:
        session.run("BEGIN")
        for _ in range(count):
            session.run("INSERT INTO rest VALUES (1, 'a'); SELECT FROM rest LIMIT 1")
        scene.proxy.arm(fault, "store", "DELETE")
        started = time.monotonic()
        scene.db.run(f"SELECT pg_terminate_backend({session.pid})")
        wait_until(lambda: not Path(f"/proc/{session.pid}").exists(), "the backend's exit")
        scene.proxy.disarm()
        return time.monotonic() - started


def test_a_terminated_backend_does_not_wait_for_a_stalled_store(scene):
    """It would wait 2 seconds for one that answers. A loaded machine gets several tries."""
    assert any(terminate_with_files(scene, 1, FAULTS["stall"]) < 1.5 for _ in range(5))
    assert scene.proxy.strikes


def test_a_terminated_backend_waits_for_a_store_that_answers(scene):
    turn = threading.Lock()

    def slowly(forward):
        with turn:
            time.sleep(0.01)
        return forward()

    def removals():
        terminate_with_files(scene, 48, slowly)
        return scene.proxy.strikes

    assert any(removals() == 48 for _ in range(5))


def test_a_commit_that_the_catalog_may_have_is_not_cancelled(scene):
    count = "SELECT count(*) FROM rest"
    with scene.db.session() as session:

        def cancel_and_lose_the_answer(forward):
            scene.db.run(f"SELECT pg_cancel_backend({session.pid}), pg_sleep(0.2)")
            return FAULTS["reset after"](forward)

        before = session.value(count)
        scene.proxy.arm(cancel_and_lose_the_answer, naming="add-snapshot")
        session.run("INSERT INTO rest VALUES (1, 'a')")
        scene.proxy.disarm()
        assert (scene.proxy.strikes, session.value(count)) == (1, before + 1)


def test_failing_queries_leak_no_memory_threads_or_files(sample, source):
    failing = [
        f"SELECT sum(10 / quantity) FROM {source}.orders JOIN heap.items USING (id)",
        f"SELECT to_number(status, '9') FROM {source}.orders ORDER BY 1",
        f"SELECT (SELECT id FROM {source}.items) FROM {source}.orders",
    ]
    with sample.session() as session:

        def after_failing(rounds):
            for query in failing * rounds:
                assert session.error(query).sqlstate[:2] in ("21", "22")
            wait_until(lambda: is_idle(session.pid), "the engine's threads to stop")
            return usage_of([session.pid]), descriptors(session.pid)

        (before, files_before), (after, files_after) = after_failing(15), after_failing(50)
    assert after.private_mb < before.private_mb + 10
    assert after.threads <= before.threads + 4
    assert files_after <= files_before + 8
