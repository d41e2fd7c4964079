"""What weir.scan proposes."""

import json
import random
import uuid

import pyarrow as pa
import pytest
from faker import Faker

from bench import detection
from bench.detection import tables
from bench.detection.values import PERSONAL, with_luhn
from rig import copies

ROWS = range(200)


@pytest.fixture
def fake():
    faker = Faker("en_US")
    faker.seed_instance(1)
    return faker


def scan(db, name, columns):
    """The class and the evidence for each column and field."""
    copies.write_iceberg(db.catalog, (db.name, name), pa.table(columns))
    db.import_table("iceberg", name, approve=False)
    found = db.rows(f"SELECT column_name, class, evidence FROM weir.scan('iceberg.{name}')")
    return {column: (label, evidence) for column, label, evidence in found}


def classes(db, name, columns):
    return {column: label for column, (label, _) in scan(db, name, columns).items()}


def test_the_tuning_half_keeps_its_score():
    judged = detection.judge(list(tables.half(held_out=False)))
    assert detection.scores(*detection.tally(judged, list(PERSONAL)))[2] >= 0.95


def test_the_further_tuning_tables_keep_their_score_without_headers():
    judged = detection.judge([table.blanked() for table in tables.tuning_only()])
    assert detection.scores(*detection.tally(judged, list(PERSONAL)))[2] >= 0.94


def test_names_alone_classify_an_empty_table(module_db):
    expected = {
        "CustomerEMail": "email",
        "Téléphone": "phone",
        "kundentelefonnummer": "phone",
        "Фамилия": "person_name",
        "生年月日": "birth_date",
        "X-Forwarded-For": "ip_address",
        "PASSPORT_NO": "national_id",
        "patient_id": "user_id",
        "email_verified": "none",
        "phone_type": "none",
        "account_id": "none",
        "tenant": "none",
        "product_name": "none",
    }
    assert (
        classes(module_db, "bare", {name: pa.array([], "string") for name in expected}) == expected
    )


def test_national_ids_by_their_check_digits(module_db):
    """Faker's check digits are independent of Weir's."""
    kinds = [
        "en_US",
        "en_CA",
        "it_IT",
        "nl_NL",
        "nl_BE",
        "pl_PL",
        "sv_SE",
        "no_NO",
        "fi_FI",
        "tr_TR",
        "zh_CN",
        "ko_KR",
        "fr_CH",
    ]
    kinds += ["es_ES nif", "es_ES nie", "pt_BR cpf", "es_MX curp", "es_CL rut"]
    kinds += ["zh_TW", "th_TH", "ru_RU individuals_inn", "ro_RO", "el_GR", "et_EE"]
    columns = {}
    for number, kind in enumerate(kinds):
        locale, provider, *_ = [*kind.split(), "ssn"]
        faker = Faker(locale)
        faker.seed_instance(number)
        columns[f"c{number}"] = [getattr(faker, provider)() for _ in range(50)]
    found = classes(module_db, "numbers", columns)
    assert dict(zip(kinds, found.values(), strict=True)) == dict.fromkeys(kinds, "national_id")


def test_aadhaar_numbers_by_verhoeffs_digit(module_db):
    """Faker ends these in Luhn's digit, so it is of no use here."""
    valid = ["999941057058", "9999 7165 8847", "999933119405", "999955183433", "999990501894"]
    wrong = [number[:-1] + str(9 - int(number[-1])) for number in valid]
    found = classes(module_db, "india", {"c1": valid, "c2": wrong})
    assert found == {"c1": "national_id", "c2": "none"}


def test_random_digits_are_nothing(module_db):
    chance = random.Random(1)
    columns = {
        f"c{n}": [str(chance.randrange(10 ** (n - 1), 10**n)) for _ in ROWS] for n in range(6, 21)
    }
    assert set(classes(module_db, "noise", columns).values()) == {"none"}


def test_one_row_in_a_hundred(module_db, fake):
    rare = {
        "email": fake.email,
        "payment_card": lambda: fake.credit_card_number("visa16"),
        "bank_account": fake.iban,
        "national_id": fake.ssn,
        "phone": lambda: fake.numerify("+44 7911 ######"),
        "ip_address": fake.ipv4_public,
        "secret": lambda: fake.bothify("ghp_????####????####????####"),
    }
    codes = [
        [make() if row % 100 == 7 else f"A{row}" for row in range(1000)] for make in rare.values()
    ]
    prose = [[f"we were asked to look at {value} again today" for value in c] for c in codes]
    found = classes(module_db, "rare", {f"c{n}": c for n, c in enumerate(codes + prose)})
    assert list(found.values()) == [*rare, *["free_text"] * len(rare)]


def test_inside_fields_json_and_urls(module_db, fake):
    columns = {
        "s": [{"plan": "pro", "who": {"to": fake.email()}} for _ in ROWS],
        "mixed": [{"a": fake.email(), "b": fake.ipv4_public()} for _ in ROWS],
        "j": [json.dumps([{"last_name": fake.last_name(), "n": row}]) for row in ROWS],
        "u": [f"https://example.com/reset?password={fake.word()}{row}" for row in ROWS],
        "list": [[fake.email(), fake.email()] for _ in ROWS],
    }
    assert classes(module_db, "nested", columns) == {
        "s": "email",
        "s.plan": "none",
        "s.who": "none",
        "s.who.to": "email",
        "mixed": "free_text",
        "mixed.a": "email",
        "mixed.b": "ip_address",
        "j": "person_name",
        "u": "secret",
        "list": "email",
    }


def test_no_value_and_no_map_key_is_shown(module_db, fake):
    def keyed(key):
        return pa.array([[(key(row), 1)] for row in ROWS], pa.map_(pa.string(), pa.int32()))

    found = scan(
        module_db,
        "canaries",
        {
            "mail": [f"canary{row}@example.com" for row in ROWS],
            "note": [f"canary wrote from {fake.ipv4_public()} about this order" for _ in ROWS],
            "by_mail": keyed(lambda row: f"canary{row % 3}@example.com"),
            "by_login": keyed(lambda row: f"canary_{'abcdefghij'[row % 10]}{row % 70}"),
            "by_few": keyed(lambda row: f"canary{'abcdefghij'[row % 10]}"),
        },
    )
    assert found["by_mail"][0] == "email"
    assert "canary" not in str(found).lower()


def test_look_alikes_are_cleared_with_a_reason(module_db, fake):
    versions = [fake.numerify("%.#.#.%#") for _ in ROWS]
    found = scan(
        module_db,
        "stock",
        {
            "order_number": [fake.credit_card_number("visa16") for _ in ROWS],
            "c1": [with_luhn(f"40202600{row:07}") for row in ROWS],
            "c2": versions,
            "product_name": [fake.name() for _ in ROWS],
            "agent": [f"Mozilla/5.0 Chrome/120.0.{row}.1 Safari/537.36" for row in ROWS],
        },
    )
    assert {label for label, _ in found.values()} == {"none"}
    assert "version numbers" in found["c2"][1]


def test_the_same_column_is_personal_only_among_people(module_db, fake):
    columns = {"id": list(ROWS), "address": [fake.street_address() for _ in ROWS]}
    assert classes(module_db, "stores", columns) == {"id": "none", "address": "none"}
    assert classes(module_db, "patients", columns) == {"id": "user_id", "address": "postal_address"}


def test_values_and_neighbours_stand_in_for_names(module_db, fake):
    czech, greek = Faker("cs_CZ"), Faker("el_GR")
    czech.seed_instance(1)
    greek.seed_instance(1)
    made = [
        ("user_id", lambda: fake.numerify("K%######")),
        ("person_name", greek.name),
        ("national_id", czech.birth_number),
        ("postal_address", czech.street_address),
        ("postal_address", czech.postcode),
        ("birth_date", lambda: f"{fake.random_int(1950, 2000)}0{fake.random_int(1, 9)}15"),
        ("phone", lambda: fake.numerify("6########")),
        ("bank_account", fake.aba),
        ("bank_account", lambda: fake.numerify("%###########")),
        ("sensitive_trait", lambda: fake.random_int(300, 1200) * 100),
        ("sensitive_trait", lambda: fake.random_element(["Warfarin 2mg", "Insulin", "Other"])),
    ]
    columns = {f"c{n}": [make() for _ in ROWS] for n, (_, make) in enumerate(made)}
    assert list(classes(module_db, "pensioners", columns).values()) == [label for label, _ in made]


def test_look_alikes_among_people_are_left_alone(module_db, fake):
    made = [
        fake.email,
        lambda: fake.numerify(f"2{fake.random_int(4, 6)}0%1%#####"),
        lambda: fake.numerify("%########"),
        lambda: fake.random_element(["White", "Black", "Red"]),
        lambda: fake.random_element(["Indian", "Chinese", "Italian"]),
        lambda: fake.random_element("HML"),
        lambda: fake.numerify("Galaxy %##"),
        lambda: fake.random_int(1, 400) * 100,
        lambda: fake.numerify("%####-####-##"),
    ]
    columns = {f"c{n}": [make() for _ in ROWS] for n, make in enumerate(made)}
    assert list(classes(module_db, "baskets", columns).values()) == ["email", *["none"] * 8]


def test_an_opaque_id_that_joins_to_a_personal_column(db):
    chance = random.Random(1)
    ids = [str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(400)]
    scan(db, "logins", {"user_id": ids[:200]})
    db.run("SELECT weir.approve('iceberg.logins')")
    found = scan(db, "clicks", {"k1": [i.replace("-", "") for i in ids[190:210]], "k2": ids[380:]})
    assert found["k1"][0] == "user_id" and "logins.user_id" in found["k1"][1]
    assert found["k2"][0] == "none"


def test_a_stewards_recogniser_comes_first(db):
    db.run("SELECT weir.create_recogniser('badge', 'user_id', value_pattern => '^Z\\d{4}$')")
    db.run("SELECT weir.create_recogniser('robots', 'none', column_pattern => '^bot_')")
    columns = {"c1": ["Z1234", "x"], "c2": ["Z12345", "x"], "BOT_email": ["a@example.com", None]}
    assert classes(db, "t", columns) == {"c1": "user_id", "c2": "none", "BOT_email": "none"}
    assert db.error("SELECT weir.create_recogniser('bad', 'email', '(')").sqlstate == "22023"


def test_any_text_can_be_scanned(module_db):
    chance = random.Random(1)
    pieces = [*"0123456789" * 3, *' -+.:@/?=&(){}[]",XKé名\u0301İ𝟗٣\n', "Mr ", "Mar", '{"a":', "19"]

    def text(most):
        return "".join(chance.choices(pieces, k=chance.randrange(most)))

    columns = {f"{n}{text(12)}": [text(4 + 2 * n) for _ in range(500)] for n in range(20)}
    columns |= {"deep": ["[" * 5000] * 500, "long": ["é1 " * 2000 + str(n) for n in range(500)]}
    assert len(classes(module_db, "anything", columns)) == len(columns)
