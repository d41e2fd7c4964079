"""A user mapping's secrets are kept where only superusers can read them, and go nowhere else."""

import pytest

from lake.front import Response, serving
from rig.database import Database


class Listener:
    """A stand-in for ClickHouse that notes each password and refuses it."""

    def __init__(self):
        self.passwords = set()

    def __call__(self, request):
        # The kill of an earlier check's query may come at any time.
        if b"KILL" not in request.body + request.target.encode():
            self.passwords.add(request.headers["X-ClickHouse-Key"])
        return Response(403)

    def sent_by(self, session, server="s"):
        self.passwords.clear()
        session.run("SELECT weir.check($1)", [server])
        return self.passwords - {None, ""}


@pytest.fixture
def listener():
    listener = Listener()
    with serving(listener) as front:
        listener.url = front.url
        yield listener


@pytest.fixture
def db(db, listener):
    db.run(
        f"CREATE SERVER s FOREIGN DATA WRAPPER weir_clickhouse OPTIONS (url '{listener.url}');"
        "GRANT USAGE ON FOREIGN SERVER s TO PUBLIC;"
        "CREATE USER MAPPING FOR PUBLIC SERVER s OPTIONS (user 'u', password 'CANARY = it''s')"
    )
    return db


SHARED = {"CANARY = it's"}


def kept(db):
    return db.column("SELECT value FROM weir.secrets WHERE server = 's' ORDER BY 1")


def reference(db):
    return db.value("SELECT reference FROM weir.secrets WHERE server = 's' AND role = 0")


def test_a_secret_reaches_its_server_and_no_reader(db, listener):
    assert listener.sent_by(db) == SHARED
    db.run("ANALYZE weir.secrets")
    reader = db.session(db.role("reader", "IN ROLE pg_read_all_data"))
    everything = reader.column(
        "SELECT m::text FROM pg_user_mapping m UNION ALL SELECT k::text FROM weir.secrets k"
        " UNION ALL SELECT s::text FROM pg_statistic s WHERE starelid = 'weir.secrets'::regclass"
    )
    assert any("user=u" in row for row in everything)
    assert not any("CANARY" in row for row in everything)
    assert db.session(db.role("plain")).error("TABLE weir.secrets").sqlstate == "42501"


def test_every_secret_option_is_moved(db):
    names = db.column("SELECT option FROM weir.options() WHERE secret AND wrapper = 'weir_iceberg'")
    options = ", ".join(f"\"{name.replace('*', 'X-Key')}\" 'CANARY'" for name in names)
    db.run("SET session_replication_role = replica")
    db.run(f"CREATE USER MAPPING FOR CURRENT_USER SERVER lake OPTIONS ({options})")
    assert db.value("SELECT count(*) FROM weir.secrets WHERE value = 'CANARY'") == len(names)
    assert not db.rows("SELECT FROM pg_user_mapping WHERE umoptions::text LIKE '%CANARY%'")


def test_a_role_uses_its_own_mapping_before_publics(db, listener):
    alice, bob = db.role("alice"), db.role("bob")
    own = db.session(alice)
    own.run("CREATE USER MAPPING FOR CURRENT_USER SERVER s OPTIONS (password 'hers')")
    assert listener.sent_by(own) == {"hers"}
    assert listener.sent_by(db.session(bob)) == SHARED
    db.run(f"SET ROLE {alice}")
    assert listener.sent_by(db) == {"hers"}


def test_a_change_applies_at_once_and_leaves_no_old_secret(db, listener):
    old = db.session()
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert listener.sent_by(old) == SHARED
    db.run("ALTER USER MAPPING FOR PUBLIC SERVER s OPTIONS (SET password 'new')")
    db.run("ALTER USER MAPPING FOR PUBLIC SERVER s OPTIONS (SET user 'other')")
    assert kept(db) == ["new"]
    assert listener.sent_by(old) == {"new"}


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER USER MAPPING FOR PUBLIC SERVER s OPTIONS (DROP password)",
        "DROP USER MAPPING FOR PUBLIC SERVER s",
        "DROP SERVER s CASCADE",
    ],
)
def test_a_secret_goes_with_its_mapping(db, statement):
    db.run(statement)
    assert kept(db) == []


def test_a_copied_reference_is_worthless(db, listener):
    role = db.role("copier")
    db.run(f"GRANT USAGE ON FOREIGN DATA WRAPPER weir_clickhouse TO {role}")
    copier = db.session(role)
    options = f"OPTIONS (password '{reference(db)}')"
    copier.run(
        f"CREATE SERVER own FOREIGN DATA WRAPPER weir_clickhouse OPTIONS (url '{listener.url}');"
        f"CREATE USER MAPPING FOR PUBLIC SERVER own {options};"
        f"CREATE USER MAPPING FOR CURRENT_USER SERVER s {options}"
    )
    for server in ("own", "s"):
        assert copier.error("SELECT weir.check($1)", [server]).sqlstate == "28000"
    assert not listener.passwords


def test_only_a_superuser_takes_secrets_to_a_new_address(db, listener):
    role = db.role("owner")
    db.run(f"ALTER SERVER s OWNER TO {role}")
    owner = db.session(role)
    move = f"ALTER SERVER s OPTIONS (SET url '{listener.url}/moved')"
    assert owner.error(move).sqlstate == "42501"
    db.run(move)
    assert listener.sent_by(owner) == SHARED


def test_a_mapping_cannot_name_another_host(db):
    statement = "ALTER USER MAPPING FOR PUBLIC SERVER lake OPTIONS (\"header.Host\" 'localhost')"
    assert db.error(statement).sqlstate == "22023"


def test_a_secret_entered_during_a_move_is_not_sent(db, listener):
    role = db.role("owner")
    db.run(f"ALTER SERVER s OWNER TO {role}; DROP USER MAPPING FOR PUBLIC SERVER s")
    owner = db.session(role)
    owner.run(f"BEGIN; ALTER SERVER s OPTIONS (SET url '{listener.url}/moved')")
    db.run("CREATE USER MAPPING FOR PUBLIC SERVER s OPTIONS (password 'CANARY')")
    owner.run("COMMIT")
    assert owner.error("SELECT weir.check('s')").sqlstate == "28000"


def test_secrets_follow_renames(db, listener):
    old, new = db.role("before"), db.role("after")
    db.run(
        f"CREATE USER MAPPING FOR {old} SERVER s OPTIONS (password 'hers');"
        f'DROP ROLE {new}; ALTER ROLE {old} RENAME TO {new}; ALTER SERVER s RENAME TO "S 2"'
    )
    assert listener.sent_by(db.session(new), "S 2") == {"hers"}
    assert listener.sent_by(db, "S 2") == SHARED


def test_secrets_survive_dump_and_restore(db, listener):
    alice = db.role("alice")
    db.run(f"CREATE USER MAPPING FOR {alice} SERVER s OPTIONS (password 'hers')")
    dump = db.directory / "dump"
    db.cluster.run("pg_dump", "--format=custom", "--file", dump, db.name)
    assert "CANARY" not in db.cluster.run("pg_restore", "--schema-only", "-f", "-", dump).stdout
    with Database() as copy:
        copy.run("DROP EXTENSION weir CASCADE; DROP SCHEMA weir, heap, iceberg, clickhouse")
        restore = ["pg_restore", "--exit-on-error", "--dbname", copy.name, dump]
        copy.cluster.run(*restore, "--section=pre-data")
        assert copy.error("SELECT weir.check('s')").sqlstate == "28000"
        copy.cluster.run(*restore, "--section=data", "--section=post-data")
        assert listener.sent_by(copy) == SHARED
        assert listener.sent_by(copy.session(alice)) == {"hers"}


def test_a_refused_mapping_is_not_logged(db):
    logged = db.cluster.log.stat().st_size
    error = db.error("CREATE USER MAPPING FOR CURRENT_USER SERVER s OPTIONS (pasword 'CANARY')")
    assert '"password"' in error.diag.message_hint
    assert b"CANARY" not in db.cluster.log.read_bytes()[logged:]


def test_the_extension_refuses_a_schema_that_a_plain_role_owns(db):
    db.run(f"DROP EXTENSION weir CASCADE; ALTER SCHEMA weir OWNER TO {db.role('squatter')}")
    assert db.error("CREATE EXTENSION weir").sqlstate == "42501"
