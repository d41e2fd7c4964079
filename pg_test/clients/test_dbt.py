"""dbt builds table, view and incremental models from governed tables."""

import json
import shutil
from pathlib import Path

from clients import programs
from rig.session import left_to_postgres

EXPECTED = {
    "daily": "SELECT day, email, count(*), sum(amount) FROM seen.sales GROUP BY 1, 2",
    "by_status": "SELECT status, email, sum(amount) FROM seen.sales GROUP BY 1, 2",
    "so_far": "SELECT * FROM seen.sales WHERE day < '{until}'",
}


def test_dbt_builds_and_documents(shop, tmp_path):
    project = shutil.copytree(Path(__file__).with_name("dbt"), tmp_path / "project")
    shop.run(f"CREATE SCHEMA built AUTHORIZATION {shop.analyst}")
    shop.run(f"ALTER ROLE {shop.analyst} SET weir.store_masked = on")
    analyst = shop.session(shop.analyst)

    def dbt(*arguments, until):
        own = {"PGUSER": shop.analyst, "PGDATABASE": shop.name, "UNTIL": until}
        own |= {"DO_NOT_TRACK": "1", "DBT_VERSION_CHECK": "false", "PYTHONDONTWRITEBYTECODE": ""}
        environment = shop.cluster.environment() | own
        return programs.output(programs.dbt(), *arguments, cwd=project, env=environment)

    for until in ("2024-02-01", "2024-06-01"):
        assert "PASS=5 WARN=0 ERROR=0" in dbt("build", until=until)
        for model, query in EXPECTED.items():
            expected = analyst.rows(f"{query.format(until=until)} ORDER BY 1")
            assert analyst.rows(f"TABLE built.{model} ORDER BY 1") == expected != [], model
    assert analyst.value("SELECT count(DISTINCT xmin::text) FROM built.so_far") == 2
    for model in EXPECTED:
        query = (project / f"target/compiled/shop/models/{model}.sql").read_text()
        assert not left_to_postgres(analyst.plan(query)), model

    dbt("docs", "generate", "--no-compile", until=until)
    sources = json.loads((project / "target/catalog.json").read_text())["sources"]
    assert [each["columns"]["amount"]["comment"] for each in sources.values()] == ["In euros"] * 3
    shop.run(f"DROP SCHEMA built CASCADE; ALTER ROLE {shop.analyst} RESET weir.store_masked")
