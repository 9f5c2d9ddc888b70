import json
from datetime import date, datetime

import pytest

from comporta.bodies import BatchRule, BodyRules, PeriodRule, ZipRule, check_batch, check_period
from comporta.bodies.byte_range import CHUNK
from tests.bodies.building import FORM, JSON, MULTIPART, documents, multipart, outcome, part, verdict, zip_of

PERIOD = PeriodRule("periodo.inicio", "periodo.fim", 12)
RULES = BodyRules(batch=BatchRule("itens", 3), period=PERIOD)
YEAR = b"periodo.inicio=2024-01&periodo.fim=2024-12"
TOO_LONG = b"periodo.inicio=2024-01&periodo.fim=2025-01"


def period(start, end):
    return json.dumps({"periodo": {"inicio": start, "fim": end}}).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("content_type", [JSON, "", "text/plain", FORM, "application/vnd.api+json"])
def test_exactly_the_cap_passes_in_any_encoding_and_content_type(encoding, content_type):
    assert verdict('{"itens": [[1, 2], {"itens": [1]}, "é"]}'.encode(encoding), RULES, content_type) == 3
    assert verdict('{"itens": [1, 2, 3, 4]}'.encode(encoding), RULES, content_type) == "batch_too_large"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", 0),
        (b'{"itens": null, "a": {"itens": [1, 2, 3, 4]}, "a": 1}', 0),
        (rb'{"\u0069tens": [1, 2, 3, 4]}', "batch_too_large"),
        (b'{"ITENS": [1, 2, 3, 4]}', "batch_too_large"),
        (b'{"itens": [1], "itens": [1, 2, 3, 4]}', "field_repeated"),
        (b'{"itens": null, "Itens": [1]}', "field_repeated"),
        (b'{"periodo": {}, "periodo": {}}', "field_repeated"),
        (b'{"itens": {"0": 1}}', "batch_not_a_list"),
        (b'{"itens": "[1, 2, 3, 4]"}', "batch_not_a_list"),
        (b"[1, 2, 3, 4]", "not_an_object"),
        (b'{"periodo": [{"inicio": "2000-01"}]}', "not_an_object"),
        (b'{"a": NaN, "itens": [1, 2, 3, 4]}', "json_malformed"),
        (b'{"itens": []} {"itens": [1, 2, 3, 4]}', "json_malformed"),
        (b'{"itens": []} "a', "json_malformed"),
        (b'{"itens": [1', "json_malformed"),
        (b'{"itens": ["\xff"]}', "json_malformed"),
        (b'{"itens": [1e99999999999999999999]}', 1),
        (b"\xef\xbb\xbf", "json_malformed"),
        (b"<itens/>", "json_malformed"),
    ],
)
def test_json_bodies(body, expected):
    assert verdict(body, RULES) == expected


@pytest.mark.parametrize("value", ["9" * 5000, r'"\ud83d"', r'"\udc00"', r'"\ud83d\ude00"'], ids=range(4))
@pytest.mark.parametrize("before", [0, CHUNK - 4000, *range(CHUNK - 8, CHUNK)])
def test_huge_integers_and_half_surrogates_are_valid_json(value, before):
    assert check_batch(" " * before + f"[{value}]", max_items=1) == 1


def test_json_has_caps_on_size_and_depth():
    assert check_batch(b"[[[1]]]", max_items=1, max_json=7, max_depth=3) == 1
    assert outcome(check_batch, b"[[[1]]]", max_items=1, max_json=6) == "body_too_large"
    assert outcome(check_batch, b"[[[1]]]", max_items=1, max_depth=2) == "json_too_deep"
    assert outcome(check_batch, b"[" * 1_000_000, max_items=1) == "json_too_deep"


def test_json_in_parts_shares_the_cap():
    rules = BodyRules(max_body=1000, batch=BatchRule("itens", 9), max_json=5)
    assert (
        verdict(multipart(part("itens", b"[1]"), part("itens", b"[2]")), rules, MULTIPART) == "json_too_large"
    )


def test_a_dotted_path_and_the_body_itself():
    assert check_batch('{"a": {"b": [1, 2]}}', field="a.b", max_items=2) == 2
    assert outcome(check_batch, '{"a": [1]}', max_items=2) == "batch_not_a_list"
    assert verdict(b"a=1", BodyRules(batch=BatchRule("", 2)), FORM) == "json_malformed"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("itens=a&itens=b&other=c&itens=d", 3),
        ("itens=a&itens=b&itens=c&%69tens=d", "batch_too_large"),
        ("itens[]=a&itens[]=a&itens%5B%5D=a&itens[]=a", "batch_too_large"),
        ("itens[0][a]=1&itens[0][b]=1&itens[1].a=1", 2),
        ("itens=a,b,c%2Cd", "batch_too_large"),
        ('itens={"a":1,"b":2}', 1),
        ("itens=+%5B1,[2,3],4]", 3),
        ("itens=[1,2,3,4]", "batch_too_large"),
        (YEAR.decode(), 0),
        (TOO_LONG.decode(), "period_too_long"),
        ("periodo[inicio]=01%2F2024&periodo[fim]=01/2025", "period_too_long"),
        ('periodo={"inicio":"2024-01","fim":"2025-01"}', "period_too_long"),
        ("periodo.inicio=2000-01&" + YEAR.decode(), "field_repeated"),
        ("periodo.inicio[0]=2000-01&periodo.fim[0]=2024-01", "period_unreadable"),
        ("periodo.inicio=&periodo.fim=", 0),
        ("periodo.inicio=&periodo.fim=2024-01", "period_incomplete"),
        ("periodo.inicio=&periodo.fim=&" + TOO_LONG.decode(), "field_repeated"),
        ("periodo.inicio=2024-01-01T00:00:00+03:00&periodo.fim=2024-12-31T23:59:59Z", 0),
        ("periodo.fim=2024-01", "period_incomplete"),
    ],
)
def test_fields_in_a_form_or_a_query(fields, expected):
    assert verdict(fields.encode(), RULES, FORM) == expected
    assert verdict(b"", RULES, "", fields.encode()) == expected


def test_fields_in_a_multipart_body():
    assert verdict(multipart(*[part("itens", b"a,b", "a.csv")] * 3), RULES, MULTIPART) == 3
    assert verdict(multipart(part("itens", b"[1,2,3,4]", "blob")), RULES, MULTIPART) == "batch_too_large"
    ends = part("periodo.inicio", b"2024-01"), part("periodo.fim", b"2025-01")
    assert verdict(multipart(*ends), RULES, MULTIPART) == "period_too_long"


def test_a_body_that_is_both_json_and_a_form_is_read_both_ways():
    assert verdict(b'{"a": "&itens=1&itens=2&itens=3&itens=4&"}', RULES, FORM) == "batch_too_large"


def test_a_form_has_a_bounded_number_of_fields():
    assert verdict(b"a&" * 100_001, RULES, FORM) == "too_many_fields"


@pytest.mark.parametrize("charset", ["ISO-8859-1", "windows-1252"])
def test_json_in_a_declared_latin_charset_is_counted(charset):
    def sent(text, rules=RULES):
        return verdict(text.encode(charset), rules, f"{JSON}; charset={charset}")

    assert sent('{"razão": "é", "itens": ["ação", "pé", "ð"]}') == 3
    assert sent('{"itens": ["é", "é", "é", "é"]}') == "batch_too_large"
    assert sent('{"ações": [1, 2]}', BodyRules(batch=BatchRule("ações", 1))) == "json_malformed"


def test_a_timestamp_may_name_its_zone():
    end = "2024-12-31T23:59:59.999999999-03:00[America/Argentina/Buenos_Aires]"
    assert verdict(period("2024-01-01T00:00Z[UTC]", end), RULES) == 0
    assert verdict(period("2023-12-31T23:00-03:00[America/Sao_Paulo]", end), RULES) == "period_too_long"


def test_a_charset_that_respells_names_is_refused():
    assert verdict(b'{"+AGk-tens": [1, 2, 3, 4]}', RULES, JSON + "; charset=utf-7") == "unsupported_charset"
    assert verdict(b"a=1", RULES, FORM + "; charset=utf-16") == "unsupported_charset"
    assert verdict(b'{"itens": [1]}', RULES, JSON + '; Charset="UTF-8"') == 1


def test_the_query_and_the_body_are_both_checked():
    assert verdict(b'{"itens": [1, 2]}', RULES, query=b"itens=1&itens=2") == "batch_too_large"
    assert verdict(period("2024-01", "2024-12"), RULES, query=YEAR) == 0
    assert verdict(period("2000-01", "2024-12"), RULES, query=YEAR) == "field_repeated"
    assert verdict(period("2024-01", None), RULES, query=b"periodo.fim=2024-02") == "period_incomplete"
    assert verdict(b"{}", RULES, query=TOO_LONG) == "period_too_long"


def test_a_period_in_the_query_goes_with_a_list_or_a_zip():
    assert verdict(b"[1]", BodyRules(period=PERIOD), query=YEAR) is None
    archive, rules = zip_of(documents(1)), BodyRules(zip=ZipRule(), period=PERIOD)
    assert verdict(archive, rules, "application/zip", YEAR) is None
    assert verdict(archive, rules, "application/zip", TOO_LONG) == "period_too_long"


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("2005-01", "2024-12", 240),
        ("2005-01", "2025-01", "period_too_long"),
        ("31/01/2005", "2025-01-01", "period_too_long"),
        ("01/2024", "29/02/2024", 2),
        ("2024-01-31", "2024-01", 1),
        (date(2024, 1, 31), datetime(2024, 2, 1, 9), 2),
        ("2024-01-31", "2024-01-30", "period_reversed"),
        ("2024-02", "2024-01", "period_reversed"),
        ("2026-01-01T00:00:00Z", "2026-12-31T23:59:59.999-03:00", 12),
        ("2026/01/31", "01.03.2026", 3),
        ("2026-01-01 00:00:00 +0300", "31/01/2026 23:59", 1),
        ("2026-01-01T00:00:00Z +9 years", "2026-02", "period_unreadable"),
    ],
)
def test_months_count_both_ends(start, end, expected):
    assert outcome(check_period, start, end, max_months=240) == expected


@pytest.mark.parametrize(
    "text",
    [
        "2024-13",
        "29/02/2023",
        "0000-01",
        "2024-01-00",
        "2024-1",
        "2024-01\n",
        "٢٠٢٤-01",
        "2024-01-31T24:00",
        202401,
        [],
    ],
)
def test_an_unreadable_end_is_refused(text):
    assert verdict(period(text, "2024-12"), RULES) == "period_unreadable"
