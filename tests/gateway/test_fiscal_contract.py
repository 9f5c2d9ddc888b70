"""Each figure of the fiscal contract, through the real gateway, in front of its sample API."""

import io
import random
import zipfile

import pytest
import requests

from comporta.demo import fiscal
from tests.support.edges import code, read_until
from tests.support.processes import FISCAL

CNPJ = "11222333000181"
MB = 10**6


@pytest.fixture
def api(make_api, store_url):
    fiscal._companies.clear()
    started = make_api(FISCAL, store=store_url, app=fiscal.app)
    started.gate.accounts.set("acme", plan="empresarial")
    started.sandbox = started.gate.keys.create("acme", sandbox=True).secret
    return started


one_store = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


def register(api, cnpj=CNPJ, **options):
    return api.call("POST /v1/empresas", json={"cnpj": cnpj}, **options)


def sped(size):
    opening = f"|0000|017|0|01012030|31012030|ACME|{CNPJ}|SP|\n".encode()
    yield opening
    for start in range(len(opening), size, MB):
        yield bytes(min(MB, size - start))


def archive(*entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method, compresslevel=1) as written:
        for number, data in enumerate(entries):
            written.writestr(f"{number}.xml", data)
    return buffer.getvalue()


def test_the_plans(api):
    assert api.call("GET /v1/empresas").headers["ratelimit-policy"] == '"default";q=600;w=60'
    api.gate.accounts.set("acme", plan="default")
    assert api.statuses(60, "GET /v1/empresas") == [200] * 59 + [429]
    assert api.statuses(7, "GET /v1/empresas", secret=api.sandbox) == [200] * 6 + [429]


def test_50_registrations_a_day_and_a_failed_one_is_free(api):
    assert [register(api, cnpj).status_code for cnpj in (CNPJ, CNPJ, "12")] == [201, 409, 422]
    assert [register(api, f"{number:014}").status_code for number in range(49)] == [201] * 49
    refused = register(api, "9" * 14)
    assert (code(refused), refused.headers["retry-after"]) == ("cota_diaria_excedida", str(15 * 3600))
    assert [register(api, f"{n:014}", secret=api.sandbox).status_code for n in range(6)] == [201] * 5 + [429]


def test_100_redeliveries_a_day(api):
    assert api.call("POST /v1/webhooks/eventos/none/reenviar").status_code == 404
    assert api.statuses(101, "POST /v1/webhooks/eventos/evt_1/reenviar") == [202] * 100 + [429]


def test_50_rejections_a_day(api):
    uploads = [
        ("sped", b"".join(sped(99))),
        ("sped", b"garbage"),
        ("xml", b"garbage"),
        ("xml?cnpj=1", archive("x")),
    ]
    assert api.call("POST /v1/xml", content=archive("<nfe/>")).status_code == 202
    codes = [code(api.call(f"POST /v1/{path}", content=data)) for path, data in uploads * 13]
    assert set(codes[:50]) == {"empresa_nao_cadastrada", "arquivo_corrompido"}
    assert codes[50:] == ["limite_de_recusas_excedido"] * 2


@one_store
@pytest.mark.parametrize(("cap", "sandbox"), [(400 * MB, False), (20 * MB, True)])
def test_a_sped_file_of_exactly_the_cap_passes_and_one_byte_more_does_not(api, cap, sandbox):
    secret = api.sandbox if sandbox else api.secret
    register(api, secret=secret)
    assert (
        api.call("POST /v1/sped", {"content-length": str(cap)}, secret=secret, content=sped(cap)).json()[
            "bytes"
        ]
        == cap
    )
    assert code(api.call("POST /v1/sped", secret=secret, content=sped(cap + 1))) == "arquivo_grande_demais"


@one_store
@pytest.mark.parametrize(("cap", "sandbox"), [(200 * MB, False), (20 * MB, True)])
def test_a_zip_of_exactly_the_cap_passes_and_one_byte_more_does_not(api, cap, sandbox):
    api.secret = api.sandbox if sandbox else api.secret
    data = archive(bytes(cap - len(archive("", method=zipfile.ZIP_STORED))), method=zipfile.ZIP_STORED)
    assert api.call("POST /v1/xml", content=data).json()["bytes"] == cap
    with api.connect("POST /v1/xml", f"content-length: {cap + 1}") as connection:
        assert read_until(connection, b"arquivo_grande_demais").startswith(b"HTTP/1.1 413")


@one_store
@pytest.mark.parametrize("headers", [{}, {"connection": "close"}])
def test_clients_that_send_an_oversized_body_still_read_the_413(api, headers):
    headers, body = {"x-api-key": api.sandbox, **headers}, bytes(40 * MB)
    assert code(api.post("/v1/sped", headers=headers, content=body)) == "arquivo_grande_demais"
    assert code(requests.post(f"{api.base_url}/v1/sped", body, headers=headers)) == "arquivo_grande_demais"


@one_store
def test_50000_files(api):
    assert [
        api.call("POST /v1/xml", content=archive(*["<a/>"] * n)).status_code for n in (50_000, 50_001)
    ] == [202, 413]


@one_store
def test_ten_times_the_zip(api):
    def padded(size):
        data = archive(bytes(10_000))
        return (
            data[:-2] + (size - len(data)).to_bytes(2, "little") + b"." * (size - len(data))
        )  # as its comment

    assert [api.call("POST /v1/xml", content=padded(size)).status_code for size in (1000, 999)] == [202, 413]


@one_store
def test_2_gb_expanded(make_api, store_url):
    """Ten times 200 MB is 2 GB, so this cap shows by itself only once the ratio is out of the way."""
    api = make_api(FISCAL.read_text().replace("max_ratio = 10,", ""), store=store_url, app=fiscal.app)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as written:
        for number in range(20):
            written.writestr(f"{number}.xml", bytes(100 * MB))
    assert api.call("POST /v1/xml", content=buffer.getvalue()).status_code == 202
    with zipfile.ZipFile(buffer, "a") as written:
        written.writestr("more.xml", "!")
    assert code(api.call("POST /v1/xml", content=buffer.getvalue())) == "arquivo_grande_demais"


@one_store
def test_an_entry_that_understates_its_size(api):
    data = archive(bytes(8 * MB), random.Random(1).randbytes(1000))
    lying = data.replace((8 * MB).to_bytes(4, "little"), (100).to_bytes(4, "little"))
    assert zipfile.ZipFile(io.BytesIO(lying)).infolist()[0].file_size == 100
    assert code(api.call("POST /v1/xml", content=lying)) in ("arquivo_grande_demais", "arquivo_corrompido")


def test_500_items_and_240_months(api):
    def ask(items, end):
        return api.call(
            "POST /v1/icms/consultas",
            json={"itens": [{}] * items, "periodo": {"inicio": "01/2005", "fim": end}},
        )

    assert ask(500, "2024-12-31").json() == {"consultados": 500}
    assert (ask(501, "2024-12").status_code, code(ask(501, "2024-12"))) == (413, "lote_grande_demais")
    assert (ask(500, "2025-01").status_code, code(ask(500, "2025-01"))) == (422, "periodo_grande_demais")
    assert code(ask(1, "2004-12")) == code(ask(1, None)) == "requisicao_invalida"
