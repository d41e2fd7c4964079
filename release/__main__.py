"""The steps behind `make build`, `package` and `package-test`, and the check of licences."""

from pathlib import Path

from release import debian, stage
from rig.home import RigError, run_command


def main(arguments: list[str]) -> None:
    # The others need only Python's own library, so that `make install` installs no package.
    match arguments:
        case ["licences"]:
            from release import licences

            licences.check()
        case ["test", pg_config, package]:
            from release import trial

            trial.run(stage.Postgres.at(pg_config), Path(package))
        case ["build", pg_config, directory]:
            stage.build(stage.Postgres.at(pg_config), Path(directory))
        case ["package", pg_config]:
            print(debian.build(stage.Postgres.at(pg_config)))
        case _:
            raise RigError("usage: python -m release licences | build … | package … | test …")


if __name__ == "__main__":
    run_command(main)
