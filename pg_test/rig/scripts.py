"""Makes the control file and the scripts that Postgres reads, from `sql/`."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from rig.home import CHECKOUT, RigError

_CONTROL = CHECKOUT / "weir.control"
_PARTS = sorted(CHECKOUT.glob("sql/*.sql"))
_NEXT_STATEMENT = r"\n+(?:ALTER|COMMENT|CREATE|DO|GRANT|INSERT|REVOKE|SELECT|--)|\s*\Z"


def version() -> str:
    (declared,) = re.findall(r"default_version = '(.*)'", _CONTROL.read_text())
    for manifest in ("Cargo.toml", "cli/Cargo.toml"):
        if tomllib.loads((CHECKOUT / manifest).read_text())["package"]["version"] != declared:
            raise RigError(f"{manifest} and weir.control must give the same version")
    return str(declared)


def _joined(parts: Iterable[Path]) -> str:
    """With comments in ASCII: any other would fail in some encodings before the script says why."""
    script = "\n".join(part.read_text() for part in parts)
    return re.sub(r"(?m)^ *--.*", lambda line: line[0].encode("ascii", "replace").decode(), script)


def fresh() -> str:
    return _joined(_PARTS)


def _as_installed(name: str) -> str:
    """A whole part of `sql/`, or the statement there that creates one object."""
    if name.endswith(".sql"):
        return _joined([CHECKOUT / "sql" / name])
    start = rf"^CREATE (FUNCTION|PROCEDURE|VIEW|TABLE|TYPE|DOMAIN)( {re.escape(name)}[ (\n].*?;)"
    found = re.findall(rf"{start}(?={_NEXT_STATEMENT})", fresh(), re.MULTILINE | re.DOTALL)
    if not found:
        raise RigError(f"an update script names {name}, which sql/ does not create")
    replaceable = ("FUNCTION", "PROCEDURE", "VIEW")
    return "\n".join(f"CREATE {'OR REPLACE ' * (k in replaceable)}{k}{rest}" for k, rest in found)


def _changes(update: Path) -> str:
    """A released update is one file. The next is a directory, whose parts may quote `sql/`."""
    if update.is_file():
        return update.read_text()
    return re.sub(
        r"(?m)^\\as_installed (.*)",
        lambda line: "\n".join(map(_as_installed, line[1].split())),
        _joined(sorted(update.glob("*.sql"))),
    )


def update(changes: str, to: str) -> str:
    """A whole update script. The last part of `sql/` then guards whatever `changes` has added."""
    return (
        '\\echo Use "ALTER EXTENSION weir UPDATE" to load this file. \\quit\n\n'
        f"SELECT weir.require_library('{to}');\n\n{changes}\n{_PARTS[-1].read_text()}"
    )


def install(directory: Path) -> None:
    files = {"weir.control": _CONTROL.read_text(), f"weir--{version()}.sql": fresh()}
    for path in CHECKOUT.glob("sql/updates/*"):
        if not (named := re.fullmatch(r"([\d.]+--([\d.]*\d))(\.sql)?", path.name)):
            raise RigError(f"{path} must be named FROM--TO, as in 0.1.0--0.2.0")
        files[f"weir--{named[1]}.sql"] = update(_changes(path), named[2])
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text)
