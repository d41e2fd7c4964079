"""Release 0.1.0 let two foreign tables over one source table disagree. The stricter now wins."""

import re

import pytest

from releases.fixture import Fixture
from rig.session import Session

TWINS = """
CREATE FOREIGN TABLE crm.loose (number integer OPTIONS (column_name 'n'), email text, ssn text)
  SERVER lake OPTIONS (schema_name 'crm', table_name 'customers');
CREATE FOREIGN TABLE crm.strict (number integer OPTIONS (column_name 'n'))
  SERVER lake OPTIONS (schema_name 'crm', table_name 'customers');
GRANT SELECT ON crm.loose, crm.strict TO PUBLIC;
"""


def open_column(table, name, remote_name, field, remote_type):
    decision = [table, "none", "approved", 1, None, "t", "none", "f", name, "{}"]
    return [*decision, remote_name, field, remote_type, "f", "2020-01-01"]


class WithTwins(Fixture):
    """In `crm.customers`, `tenant` scopes rows, `email` is masked and `ssn` is denied."""

    @property
    def dump(self):
        dump = super().dump
        (source,) = re.findall(r"^crm\.customers\tapproved\t(\S+\t\S+)", dump, re.MULTILINE)
        rows = {
            "tables": [
                ["crm.loose", "approved", source, 3, "f", None, None, "2020-01-01"],
                ["crm.strict", "approved", source, 1, "t", None, None, "2020-01-01"],
            ],
            "classification": [
                open_column("crm.loose", "number", "n", 1, "int"),
                open_column("crm.loose", "email", "email", 6, "string"),
                open_column("crm.loose", "ssn", "ssn", 7, "string"),
                open_column("crm.strict", "number", "n", 1, "int"),
            ],
            "row_policies": [
                ["crm.strict", "late", "partner", "(number > 1)", "{number}"],
                ["crm.strict", "all", "analyst", "true", "{}"],
            ],
        }
        for table, added in rows.items():
            (head,) = re.findall(rf"^COPY weir\.{table} .*\n", dump, re.MULTILINE)
            lines = ["\t".join(r"\N" if v is None else str(v) for v in row) for row in added]
            dump = dump.replace(head, head + "\n".join(lines) + "\n")
        return dump.replace("\nCOPY ", f"{TWINS}\nCOPY ", 1)


@pytest.fixture(scope="module")
def cluster():
    with WithTwins("0.1.0").cluster() as cluster:
        yield cluster


@pytest.mark.parametrize("way", ["install", "restore"])
def test_10_the_stricter_of_two_old_reviews_wins(cluster, way):
    getattr(WithTwins("0.1.0"), way)(cluster, way)

    def answer(role, query):
        with Session(cluster.connect(way, role)) as session:
            answer = session.answer(f"{query} ORDER BY 1")
        return answer.sqlstate or [value for (value,) in answer.rows]

    with Session(cluster.connect(way)) as steward:
        if way == "install":
            steward.run("DROP FOREIGN TABLE crm.profiles CASCADE; ALTER EXTENSION weir UPDATE")
        for query in ("n FROM crm.customers", "number FROM crm.loose", "number FROM crm.strict"):
            assert answer("analyst", f"SELECT {query}") == ["2", "4", "6", "8"]
            assert answer("partner", f"SELECT {query}") == ["3", "5"]
            assert answer("support", f"SELECT {query}") == "42501"
        assert answer("partner", "SELECT email FROM crm.loose") == ["****.com"] * 2
        assert answer("partner", "SELECT ssn FROM crm.loose") == "42501"
        steward.run("SELECT weir.create_row_policy('again', 'crm.loose', 'support', 'number = 7')")
        assert answer("support", "SELECT n FROM crm.customers") == ["7"]
