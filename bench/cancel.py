"""The suite on stopping."""

from bench.measure import verdict
from bench.run import Run
from interrupts import POINTS, WAYS, interrupt, staged
from rig.database import Database

_TARGET_MS = 200
_MOMENTS_SECONDS = [0.15, 0.6, 1.5]


def cancel(run: Run) -> None:
    """The longest delay after a cancel, a statement timeout and a termination, at each point"""
    print(f"{'ms':20}" + "".join(f"{name:>12}" for name in [*WAYS, "remote work", "threads"]))
    answers, remotes = [], []
    with Database() as db, staged(db) as scene:
        for name in run.choose({name: point.statement for name, point in POINTS.items()}):
            point = POINTS[name]
            moments = [0.5] if point.service else [at * run.scale for at in _MOMENTS_SECONDS]
            by_way = [[interrupt(scene, point, way, at) for at in moments] for way in WAYS]
            worst = [max(delays.answer_ms for delays in trials) for trials in by_way]
            remote = max(delays.remote_ms for trials in by_way for delays in trials)
            idle = max(delays.idle_ms for trials in by_way for delays in trials)
            print(
                f"{name:20}" + "".join(f"{ms:12.0f}" for ms in [*worst, remote, idle]), flush=True
            )
            answers += worst
            remotes.append(remote)
    for what, longest in ("the client's answer", max(answers)), ("remote work", max(remotes)):
        print(
            f"Target {_TARGET_MS} ms for {what}: {longest:.0f} ms, {verdict(longest < _TARGET_MS)}"
        )
