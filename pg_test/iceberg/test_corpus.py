"""Tables that Spark, Flink, Hive, Impala, Trino and others wrote, with their known answers."""

import json
import shutil

import pytest

from lake.checks import rows_every_way
from rig.database import approve_unmasked
from rig.home import CHECKOUT

CORPUS = CHECKOUT.parent / "shared" / "iceberg-corpus"
if not CORPUS.exists():
    pytest.skip(f"THE ICEBERG CORPUS IS NOT AT {CORPUS}", allow_module_level=True)
CASES = json.loads((CORPUS / "cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_corpus(module_db, case):
    name = case["name"]
    folder = shutil.copytree(CORPUS / name, module_db.directory / name)
    module_db.run(
        "SELECT weir.attach($1, 'lake', $2, relocate_from => $3, relocate_to => $4)",
        [name, str(folder / case["metadata"]), case["relocate_from"], str(folder)],
    )
    approve_unmasked(module_db, name)
    for check in case["checks"]:
        rows = rows_every_way(module_db, check["sql"].replace("{t}", name))
        assert [list(row) for row in rows] == check["rows"], check["sql"]
