"""The kinds of value that only the tables of tuning.txt use, by class. They are model-labelled."""

import itertools
from collections.abc import Iterable

from faker import Faker

from bench.detection.values import Make, days_ago, pick, provider, with_luhn


def shaped(shapes: str) -> Make:
    """In a shape, # is a digit, % a digit but 0, and ? a capital."""
    return lambda f, _: f.bothify(f.random.choice(shapes.split("|"))).upper()


def joined(*parts: str) -> Make:
    makers = [pick(part) for part in parts]
    return lambda f, row: " ".join(str(make(f, row)) for make in makers).strip()


def weighted(digits: str, weights: Iterable[int]) -> int:
    return sum(int(digit) * weight for digit, weight in zip(digits, weights, strict=False))


def modulo_11(f: Faker, shape: str) -> str:
    while True:
        body = f.numerify(shape)
        check = -weighted(body, range(len(body) + 1, 1, -1)) % 11
        if check < 10:
            return f"{body}{check}"


def nhs(f: Faker, _: int) -> str:
    number = modulo_11(f, f.random.choice("467") + "########")
    return f"{number[:3]} {number[3:6]} {number[6:]}"


def clabe(f: Faker, _: int) -> str:
    body: str = f.random.choice(["002", "012", "014", "072"]) + f.numerify("#" * 14)
    return body + str(-weighted(body, itertools.cycle([3, 7, 1])) % 10)


def born_dutch(f: Faker, _: int) -> str:
    day = days_ago(f, 19, 64)
    months = ["jan", "feb", "mrt", "apr", "mei", "jun", "jul", "aug", "sep", "okt", "nov", "dec"]
    return f"{day.day} {months[day.month - 1]} {day.year}"


PERSONAL: dict[str, dict[str, Make]] = {
    "person_name": {
        "titled_name": lambda f, n: f"{pick('Mr|Mrs|Ms|Dr')(f, n)} {f.last_name()}",
        "upper_name": lambda f, _: f.name().upper(),
        "upper_last": lambda f, _: f.last_name().upper(),
        "lower_name": lambda f, _: f.name().lower(),
        "slashed_name": lambda f, _: f"{f.last_name()}/{f.first_name()}".upper(),
    },
    "phone": {
        "mobile_in": shaped("9#########|8#########|7#########|6#########"),
        "mobile_es": shaped("6########|6########|6########|7########"),
        "mobile_float": lambda f, _: float(f.numerify("23480########")),
    },
    "postal_address": {"upper_street": lambda f, _: f.street_address().upper()},
    "birth_date": {
        "born_any_age": lambda f, _: days_ago(f, 0, 95),
        "born_compact": lambda f, _: int(days_ago(f, 18, 80).strftime("%Y%m%d")),
        "born_short": lambda f, _: days_ago(f, 18, 75).strftime("%d-%b-%y").upper(),
        "born_dutch": born_dutch,
        "birth_year": lambda f, _: days_ago(f, 18, 90).year,
    },
    "national_id": {
        "birth_number": provider("birth_number"),
        "nif_pt": lambda f, _: modulo_11(f, f.random.choice("12") + "#######"),
        "nhs": nhs,
        "passport_in": shaped("?%######"),
        "passport_it": shaped("YA#######|YB#######|CA#####??"),
        "passport_us": shaped("%########|?########|??#######"),
    },
    "bank_account": {
        "sort_code_gb": shaped("20-##-##|30-##-##|40-##-##|60-##-##|09-01-##"),
        "account_gb": shaped("########"),
        "aba_number": provider("aba"),
        "account_us": shaped("########|##########|############"),
        "account_in": shaped("%##########|%#############"),
        "ifsc_code": shaped("SBIN00#####|HDFC000####|ICIC000####"),
        "clabe_mx": clabe,
    },
    "user_id": {
        "staff_code": lambda f, _: f.numerify("P-#####"),
        "plate_gb": shaped("??## ???"),
        "imei_no": lambda f, _: with_luhn(f.numerify(f.random.choice(["35", "86"]) + "#" * 12)),
        "at_handle": lambda f, _: f"@{f.word()}_{f.word()}",
        "gamer_tag": lambda f, _: f"{f.first_name()}{f.word().title()}{f.random.randrange(99)}",
    },
    "sensitive_trait": {
        "annual_pay": lambda f, _: int(round(f.random.lognormvariate(11, 0.4), -2)),
        "monthly_pay": lambda f, _: int(round(f.random.lognormvariate(10.6, 0.3), -1)),
        "sex_word": pick("Female|Male|Female|Male|Not stated"),
        "sex_de": pick("männlich|weiblich|divers"),
        "sex_fr": pick("H|F"),
        "sex_pt": pick("Masculino|Feminino"),
        "sex_zh": pick("男|女"),
        "race_us": pick("White|Black|Amer-Indian-Eskimo|Asian-Pac-Islander|Other"),
        "ethnicity_gb": pick("White British|Pakistani|Black Caribbean|Indian|Mixed|Chinese|Irish"),
        "religion_us": pick("Evangelical|Methodist|Nothing in particular|Catholic|LDS|Refused"),
        "religion_de": pick("römisch-katholisch|evangelisch|konfessionslos|muslimisch|sonstige"),
        "religion_id": pick("Islam|Kristen|Katolik|Hindu|Buddha|Konghucu"),
        "party_us": pick("DEM|REP|IND|LIB|GRN"),
        "party_de": pick("CDU/CSU|SPD|Grüne|FDP|AfD|Linke|weiß nicht"),
        "orientation_words": pick("Straight|Gay or lesbian|Bi|Prefer not to say|Something else"),
        "condition": pick(
            "Atrial fibrillation|CKD stage 3|Hay fever|Hypothyroidism|Heart failure|Insomnia|"
            "Osteoarthritis of knee|Acid reflux|Glaucoma|High cholesterol|UTI|Sciatica"
        ),
        "drug": pick(
            "Sertraline 50mg|Amlodipine 5mg|Levothyroxine 100mcg|Gabapentin 300mg|Warfarin 2mg|"
            "Prednisone 10mg|Insulin glargine|Salbutamol inhaler|Tramadol 50mg|Ibuprofen 400mg"
        ),
        "illness_es": pick("Hipertensión|Lumbalgia|Gripe|Ansiedad|Asma|Cefalea|Revisión|Otitis"),
        "illness_fr": pick("Diabète|Insuffisance cardiaque|AVC|Pneumopathie|Cancer du sein|Chute"),
        "illness_zh": pick("高血压|糖尿病|上呼吸道感染|慢性胃炎|冠心病|腰痛"),
    },
    "free_text": {
        "opinion": joined(
            "Honestly|To be fair|Since March|After the move||Most days",
            "I felt ignored|my manager never listened|we could not log in|I loved it|it hurt me",
            "and nobody called me back|but my wife disagrees|so I gave up|which surprised me|",
            "!|.|...|:(|",
        ),
        "remark_es": joined(
            "Acude con su hija|Vive sola|Refiere mareos|No vino ayer|Llama su marido|Está de baja",
            "y pide cita por la tarde|desde hace dos semanas|tras un viaje|por motivos de trabajo",
            "Revisar en un mes.|Se deriva.|Pendiente de analítica.|Avisar antes.|",
        ),
        "remark_pl": joined(
            "Prosi o kontakt|Nie odbiera|Zalega z opłatą|Mieszka u syna|Wyjechała za granicę",
            "po godzinie piętnastej|od zeszłego tygodnia|z powodu choroby|do końca miesiąca",
            "oddzwonić jutro|wysłać pismo|sprawa zamknięta|czekamy na dokumenty|",
        ),
    },
}

IMPERSONAL: dict[str, Make] = {
    "five_digits": lambda f, _: f.random.randrange(4000, 99000),
    "nine_digits": shaped("%########"),
    "spaced_number": lambda _, row: f"2026 {4100 + row * 3:06}",
    "lettered_code": shaped("??#######"),
    "booking_code": shaped("??#?#?"),
    "flight_no": shaped("BA###|LH####|UA##"),
    "vin_no": provider("vin"),
    "ndc_code": shaped("#####-####-##"),
    "isin_code": shaped("US##########|LU##########"),
    "round_amount": lambda f, _: int(round(f.random.lognormvariate(8.8, 1), -2)),
    "principal": lambda f, _: int(round(f.random.lognormvariate(12.6, 0.6), -3)),
    "class_year": lambda f, _: f.random.randrange(1975, 2026),
    "state_code": pick("CA|TX|NY|FL|OH|WA|IN|MD"),
    "age_band": pick("18-29|30-44|45-64|65+"),
    "tenure": pick("Owned|Rented|Mortgaged"),
    "entry_class": pick("PPD|CCD|WEB|TEL"),
    "degree": pick("BA History|BSc Physics|LLB|MBA|BA Asian Studies|MEng"),
    "genre": pick("Drama|Comedy|Western|Horror|Romance"),
    "cuisine": pick("Indian|Chinese|Italian|Asian fusion|Caribbean|African|French"),
    "fund_style": pick("Conservative|Balanced|Growth|Asian equity|Income"),
    "breed": pick("Angus|Hereford|Murray Grey|Brahman|Holstein"),
    "offence": pick("Parked in a restricted street|No valid ticket on display|Overstayed"),
    "car": pick("Ford Focus|Kia Rio|Toyota Camry|Mercedes Vito|Tesla Model 3|Skoda Octavia"),
    "dish": joined(
        "Roast|Spicy|Baked|Grandma's|Quick", "Salmon|Lentil|Leek|Plum", "Pie|Soup|Salad"
    ),
    "gadget": lambda f, n: (
        f"{pick('Galaxy|Pixel|Redmi Note|Latitude|Hard Drive')(f, n)} {f.random.randrange(3, 990)}"
    ),
    "road": lambda f, n: f"{pick('Route|Highway|County Road')(f, n)} {f.random.randrange(400)}",
    "headline": lambda f, _: " ".join(f.words(f.random.randint(2, 6))).title(),
    "git_branch": lambda f, _: f"fix/{f.word()}-{f.random.randrange(900)}",
    "commit_message": lambda f, n: (
        f"{pick('Fix|Add|Drop')(f, n)} {f.bs()} in the {f.word()} module"
    ),
    "blurb": lambda f, _: f"A {f.catch_phrase().lower()} that can {f.bs()}.",
}
