"""`make fuzz`: a long run of generated queries."""

import argparse
import sys

from generator import compare, compare_masked


def main() -> None:
    parser = argparse.ArgumentParser(prog="make fuzz ARGS='…'")
    parser.add_argument("--seed", type=int, default=0, help="the first query's")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--failures", type=int, default=10, help="stop after this many")
    parser.add_argument("--timeout", type=int, default=20, help="for a statement, in seconds")
    parser.add_argument("--masked", action="store_true", help="reads and writes of masked values")
    arguments = parser.parse_args()
    failures = 0
    comparer = compare_masked.comparer if arguments.masked else compare.comparer
    with comparer(arguments.timeout) as queries:
        for done, seed in enumerate(range(arguments.seed, arguments.seed + arguments.count), 1):
            if report := queries.check(seed):
                failures += 1
                print(f"{report}\n", flush=True)
            if failures == arguments.failures:
                break
            if done % 5000 == 0:
                print(f"{done} queries, {failures} differences", file=sys.stderr)
    print(f"{queries.summary()}, {failures} differences")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
