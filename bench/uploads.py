"""Large uploads through the gateway under the fiscal contract: time, memory, and other requests meanwhile."""

import random
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import httpx

from bench.gateway import comporta_serve, nginx_proxy
from bench.harness import OTHER_CORE, Bench, megabytes, pinned, ratio, spread
from comporta import Gate
from comporta.bodies import check_zip
from tests.support.processes import FISCAL, Server, eventually, free_port, program

CNPJ = "11222333000181"
MB = 10**6


def _write_sped(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        file.write(f"|0000|017|0|01012030|31012030|ACME|{CNPJ}|SP|\n".encode())
        while file.tell() < size:
            file.write(random.randbytes(min(MB, size - file.tell())))
    return path


def _write_zip(path: Path, files: int) -> Path:
    """Each file deflates to just under 4 kB, so that 50,000 of them come to just under 200 MB."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(files):
            items = "".join(
                f'<det nItem="{item}"><cProd>{random.randbytes(34).hex()}</cProd><CFOP>5102</CFOP></det>'
                for item in range(82)
            )
            archive.writestr(f"nfe/{number}.xml", f"<NFe>{items}</NFe>")
    return path


def _upload(
    server: Server, path: str, file: Path, headers: dict[str, str]
) -> tuple[float, float, list[float]]:
    """Seconds, the most memory added, and the time of each other request made meanwhile."""
    command = [program("curl"), "-sSf", "-o/dev/null", "-XPOST", "-T", file, server.url + path]
    command += [f"-H{name}: {value}" for name, value in headers.items()]
    before, peak, others = megabytes(server), 0.0, []
    with httpx.Client(headers=headers) as client:
        started_at = time.perf_counter()
        curl = subprocess.Popen(pinned(OTHER_CORE, *command))
        while curl.poll() is None:
            others.append(client.get(server.url + "/v1/empresas").raise_for_status().elapsed.total_seconds())
            peak = max(peak, megabytes(server))
            time.sleep(0.02)
    if curl.returncode:
        raise SystemExit(f"The upload to {path} failed.")
    return time.perf_counter() - started_at, peak - before, others


def uploads(bench: Bench) -> None:
    port, store = free_port(), f"sqlite:///{bench.scratch('store.db')}"
    sample_api = [
        sys.executable,
        "-m",
        "uvicorn",
        "comporta.demo.fiscal:app",
        "--port",
        port,
        "--no-access-log",
    ]
    upstream = bench.start(sample_api, port, OTHER_CORE)
    with Gate.from_file(FISCAL, store=store) as gate:
        gate.accounts.create("acme", limit="100000/minute")
        headers = {
            "x-api-key": gate.keys.create("acme").secret,
            "comporta-account": "acme",
            "comporta-environment": "live",
        }
    (policy := bench.scratch("fiscal.toml")).write_text(
        FISCAL.read_text() + '\n[origin]\nlimit = "100000/minute"'
    )
    ours, nginx = comporta_serve(bench, policy, store, upstream), nginx_proxy(bench, upstream)
    eventually(lambda: httpx.post(ours.url + "/v1/empresas", json={"cnpj": CNPJ}, headers=headers).is_success)

    speds = [_write_sped(bench.scratch("sped.txt"), size * MB) for size in (40, 400)]
    zips = [_write_zip(bench.scratch("notes.zip"), files) for files in (5_000, 50_000)]
    cases = [("Comporta", ours, "/v1/sped", file) for file in speds] + [
        ("nginx", nginx, "/v1/sped", speds[1])
    ]
    print("\nUploads through the gateway")
    for name, server, path, file in cases + [("Comporta", ours, "/v1/xml", file) for file in zips]:
        seconds, added, others = zip(
            *(_upload(server, path, file, headers) for _ in range(bench.rounds)), strict=True
        )
        print(
            f"  {name:<9}{path:<9}{file.stat().st_size / MB:4.0f} MB {spread(seconds, 2):>18} s"
            f"   {max(added):4.1f} MB added   {sum(map(len, others))} other requests,"
            f" the slowest in {max(map(max, others)) * 1000:.0f} ms",
            flush=True,
        )
    _beside_testzip(bench, zips[1])


def _beside_testzip(bench: Bench, file: Path) -> None:
    checks = {
        "check_zip": lambda: check_zip(file),
        "zipfile's testzip": lambda: zipfile.ZipFile(file).testzip(),
    }
    times: dict[str, list[float]] = {name: [] for name in checks}
    for _ in range(bench.rounds):
        for name, check in checks.items():
            started_at = time.perf_counter()
            check()
            times[name].append(time.perf_counter() - started_at)
    for name, found in times.items():
        print(f"  {name:<26}{spread(found, 2):>18} s")
    ratio("speed against testzip", times["zipfile's testzip"], times["check_zip"])
