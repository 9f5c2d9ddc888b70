import gzip

import httpx
import pytest
import requests

from comporta.bodies import MULTIPART_FRAMING, BatchRule, BodyRules, ZipRule, is_multipart
from comporta.bodies.byte_range import CHUNK
from tests.bodies.building import BOUNDARY, JSON, MULTIPART, documents, multipart, part, verdict, zip_of

ZIPS = BodyRules(zip=ZipRule(max_files=3, max_ratio=10))
GOOD = part("file", zip_of(documents(2)), "a.zip")
BOMB = zip_of({"a": bytes(1_000_000)})
LINE = b"--" + BOUNDARY.encode()


@pytest.mark.parametrize("cap", [10, *range(CHUNK - 130, CHUNK - 70)])
def test_a_file_of_exactly_the_cap_passes_with_its_framing(cap):
    rules = BodyRules(max_body=cap)
    assert verdict(multipart(part("f", bytes(cap), "a"), part("note", b"hi")), rules, MULTIPART) is None
    assert verdict(multipart(part("f", bytes(cap + 1), "a")), rules, MULTIPART) == "body_too_large"


def test_files_count_together():
    body = multipart(part("f", bytes(6), "a"), part("f", bytes(5), ""))
    assert verdict(body, BodyRules(max_body=10), MULTIPART) == "body_too_large"


def test_a_plain_body_gets_no_framing():
    assert verdict(bytes(10), BodyRules(max_body=10)) is None
    assert verdict(bytes(11), BodyRules(max_body=10)) == "body_too_large"


def test_text_fields_are_bounded_by_the_framing():
    body = multipart(part("note", bytes(MULTIPART_FRAMING)))
    assert verdict(body, BodyRules(max_body=10), MULTIPART) == "body_too_large"


@pytest.mark.parametrize(
    ("rules", "plain", "files"),
    [
        (BodyRules(max_body=5), 5, 5),
        (BodyRules(zip=ZipRule()), 10**9, 10**9),
        (BodyRules(batch=BatchRule("a", 1)), 10**7, 10**7),
        (BodyRules(max_body=50, batch=BatchRule("a", 1), max_json=7), 7, 50),
        (BodyRules(max_body=5, batch=BatchRule("a", 1), max_json=7), 5, 5),
    ],
)
def test_wire_cap(rules, plain, files):
    assert (rules.wire_cap(JSON), rules.wire_cap(MULTIPART)) == (plain, files + MULTIPART_FRAMING)


def test_no_rule_means_no_cap():
    assert BodyRules().wire_cap(MULTIPART) is None


def test_the_media_type_is_read_in_any_letter_case():
    assert is_multipart(" Multipart/Form-Data;boundary=x")
    assert not is_multipart("text/plain; a=multipart/form-data")


def test_uploads_from_real_clients_pass():
    upload = {"data": {"cnpj": "1"}, "files": {"arquivo": ('ação; "1".zip', zip_of(documents(3)))}}
    first = httpx.Request("POST", "http://api.test", **upload)
    second = requests.Request("POST", "http://api.test", **upload).prepare()
    assert verdict(first.read(), ZIPS, first.headers["content-type"]) is None
    assert verdict(second.body, ZIPS, second.headers["content-type"]) is None


def test_the_spelling_of_dotnet_and_java_passes():
    headers = b"Content-Disposition: form-data; name=file; filename=a.zip; filename*=utf-8''a.zip\r\n\r\n"
    body = b"A preamble.\r\n" + multipart(headers + zip_of(documents(1)), boundary="----=_Part_0")
    assert verdict(body, ZIPS, 'multipart/form-data; boundary="----=_Part_0"') is None
    assert verdict(body, ZIPS, "multipart/form-data;charset=UTF-8;boundary=----=_Part_0") is None


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (part("note", "competência".encode()), None),
        (part("unchosen", b"", ""), None),
        (part("manifest", b"{}", "blob"), None),
        (GOOD, "zip_too_many_files"),
        (part("note", BOMB), "zip_ratio_too_high"),
        (part("note", b"text" + BOMB), "zip_ratio_too_high"),
        (part("file", BOMB, "a.txt"), "zip_ratio_too_high"),
        (part("file", gzip.compress(bytes(100_000)), "a.txt"), "zip_ratio_too_high"),
        (part("file", b"text", "b.ZIP"), "not_a_zip"),
        (part("file", b"UEsDBA==", "b", "Content-Transfer-Encoding: base64\r\n"), "part_encoded"),
    ],
)
def test_a_part_beside_the_zip(other, expected):
    assert verdict(multipart(GOOD, other), ZIPS, MULTIPART) == expected


def test_a_form_with_no_zip_is_refused():
    assert verdict(multipart(part("file", b"text", "a.xml")), ZIPS, MULTIPART) == "not_a_zip"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        BOMB,
        multipart(GOOD)[:-6],
        multipart(GOOD) + BOMB,
        BOMB + b"\r\n" + multipart(GOOD),
        multipart(GOOD) + part("late", b"text"),
        multipart(GOOD) + multipart(GOOD),
        multipart(GOOD, part("note", b"a\n" + LINE + b"\n" + GOOD)),
        multipart(GOOD, part("note", b"a" + LINE + b"\r\n" + GOOD)),
        multipart(GOOD, part("note", b"a\r\n" + LINE + b"x\r\n" + GOOD)),
        multipart(GOOD, b"\r\nno headers"),
        multipart(GOOD, part('a"; name="b', b"")),
        multipart(GOOD, part('a"; name*="b', b"")),
        multipart(GOOD, part("a", b"", headers='Content-Disposition: form-data; name="b"\r\n')),
        multipart(GOOD, part("a", b"", headers="A: b\n\nc\r\n")),
        multipart(GOOD, part("a", b"", headers=f"A: {'b' * 9000}\r\n")),
    ],
    ids=lambda body: str(len(body)),
)
def test_a_body_that_parsers_split_differently_is_refused(body):
    assert verdict(body, ZIPS, MULTIPART) == "multipart_malformed"


@pytest.mark.parametrize("content_type", ["multipart/form-data", MULTIPART + "; boundary=b", MULTIPART + "é"])
def test_a_missing_or_ambiguous_boundary_is_refused(content_type):
    assert verdict(multipart(GOOD), ZIPS, content_type) == "multipart_malformed"
