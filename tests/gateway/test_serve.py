"""`comporta serve`, as a process with several workers."""

import os
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

from tests.support.processes import (
    COMPORTA,
    comporta_command,
    eventually,
    free_port,
    gateway_process,
    is_listening,
    program,
)

WINDOW = "8000h"  # no test straddles the end of one


def connections_to_each_worker(server, workers, each, cleanup):
    """Clients whose open connections are spread over all of the workers."""
    by_worker = {}

    def add_one():
        client = cleanup.enter_context(httpx.Client(base_url=server.url, verify=False, timeout=60))
        port = client.get("/live").extensions["network_stream"].get_extra_info("client_addr")[1]
        for child in children:
            if any(each.raddr and each.raddr.port == port for each in child.net_connections()):
                by_worker.setdefault(child, []).append(client)
                if len(by_worker[child]) == each:
                    child.suspend()  # so that the others accept
        return len(by_worker) == workers and all(len(clients) >= each for clients in by_worker.values())

    eventually(lambda: httpx.get(server.url + "/live", verify=False, timeout=60).is_success)
    children = psutil.Process(server.process.pid).children()
    eventually(add_one, within=90)
    for child in by_worker:
        child.resume()
    return [client for clients in by_worker.values() for client in clients]


@pytest.mark.parametrize("store_url", ["sqlite", "redis", "postgres", "pgbouncer"], indirect=True)
def test_four_workers_admit_exactly_the_limit_and_hear_of_changes(serve, app, store_url, cleanup):
    gate, server = serve(f'plans.default = "5/{WINDOW}"\nroutes."/live".exempt = true', 4, store_url)
    secrets = [gate.keys.create("acme").secret for _ in range(2)] * 20
    clients = connections_to_each_worker(server, 4, 10, cleanup)

    def burst():
        with ThreadPoolExecutor(40) as threads:
            sent = threads.map(
                lambda client, secret: client.get("/a", headers={"x-api-key": secret}), clients, secrets
            )
            return sorted(response.status_code for response in sent)

    assert burst() == [200] * 5 + [429] * 35
    gate.accounts.set("acme", limit=f"8/{WINDOW}")
    gate.keys.revoke(secrets[0])
    assert burst() == [200] * 3 + [401] * 20 + [429] * 17
    assert secrets[0] not in server.log.read_text()


@pytest.mark.parametrize("store_url", ["sqlite", "redis", "postgres", "pgbouncer"], indirect=True)
def test_20_duplicates_over_two_workers_run_the_handler_once(serve, app, store_url, cleanup):
    gate, server = serve('routes."/live".exempt = true', 2, store_url)
    headers = {"x-api-key": gate.keys.create("acme").secret, "idempotency-key": "k", "x-hold": "1"}
    clients = connections_to_each_worker(server, 2, 10, cleanup)
    with ThreadPoolExecutor(20) as threads:
        attempts = [threads.submit(client.post, "/a", headers=headers) for client in clients]
        eventually(lambda: sum(attempt.done() for attempt in attempts) == 19)
        app.release()
    assert sorted(attempt.result().status_code for attempt in attempts) == [200] + [409] * 19
    assert {client.post("/a", headers=headers).headers["idempotent-replayed"] for client in clients} == {
        "true"
    }
    assert sum(call.method == "POST" for call in app.calls) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_a_shutdown_finishes_requests_in_flight(serve, app, workers):
    _, server = serve("public = true", workers)
    with ThreadPoolExecutor(1) as threads:
        pending = threads.submit(httpx.get, server.url, headers={"x-hold": "1"}, timeout=60, verify=False)
        app.wait_for_calls(1)
        with httpx.Client(verify=False) as idle:
            stream = idle.get(server.url).extensions["network_stream"]
            server.process.send_signal(signal.SIGTERM)
            assert stream.read(1, timeout=30) == b""  # the shutdown has begun
        app.release()
        assert pending.result().status_code == 200
    server.process.wait(30)
    assert not is_listening(server.port)


def test_curl_reads_the_413_of_an_upload_that_it_sends_whole(serve, tmp_path):
    _, server = serve('public = true\nroutes."/a".max_body = "1MB"', 1)
    (upload := tmp_path / "upload").write_bytes(bytes(30_000_000))
    for headers in (
        [],
        ["-HExpect:"],
        ["-HExpect:", "-HConnection: close"],
        ["-HTransfer-Encoding: chunked"],
    ):
        sent = subprocess.run(
            [program("curl"), "-sS", "-T", upload, *headers, server.url + "/a"], capture_output=True
        )
        assert b'"file_too_large"' in sent.stdout, sent.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--upstream", "localhost:8000"], "starts with http://"),
        (["--store", "memory://", "--workers", 2], "count alone"),
        (["--store", "mysql://user:hunter2@db/x"], "sqlite:///relative.db"),
        (["--store", "sqlite:///no/such/folder.db"], "Cannot create"),
    ],
)
def test_a_bad_start_says_why(tmp_path, options, message):
    (tmp_path / "comporta.toml").write_text("# defaults")
    done = comporta_command(
        "serve", "--upstream", f"http://127.0.0.1:{free_port()}", *options, cwd=tmp_path, check=False
    )
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr


def test_workers_stop_when_their_supervisor_is_killed(serve):
    _, server = serve("public = true", 2)
    assert httpx.get(server.url, timeout=60).is_success
    server.process.kill()
    assert eventually(lambda: not is_listening(server.port))


def kill_workers(server):
    workers = [each for each in psutil.Process(server.process.pid).children() if each.net_connections()]
    for worker in workers:
        worker.kill()
    assert not psutil.wait_procs(workers, 30)[1]


def test_a_replaced_worker_has_the_policy_in_force_and_not_one_that_was_refused(serve, tmp_path):
    gate, server = serve("public = true", 2)
    headers, policy = {"x-api-key": gate.keys.create("acme").secret}, tmp_path / "comporta.toml"
    policy.write_text('routes."/admin".scope = "admin"')
    eventually(lambda: server.log.read_text().count("Reloaded") == 2)
    policy.write_text('store = "sqlite:///another.db"')
    eventually(lambda: server.log.read_text().count("stays in force") == 2)
    kill_workers(server)
    assert httpx.get(server.url + "/admin", headers=headers, timeout=60).status_code == 403


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_stops_nothing(serve, tmp_path, workers):
    _, server = serve("public = true", workers)
    for reloads in (1, 2):
        (tmp_path / "comporta.toml").write_text("public = true" + "\n" * reloads)
        eventually(lambda count=reloads * workers: server.log.read_text().count("Reloaded") == count)
        os.killpg(server.process.pid, signal.SIGHUP)
    assert httpx.get(server.url, timeout=60).is_success
    assert "ERROR" not in server.log.read_text()


def test_the_gateway_stops_when_its_terminal_closes(tmp_path, cleanup):
    (tmp_path / "comporta.toml").write_text("public = true")
    window, terminal = os.openpty()
    command = [*COMPORTA, "serve", "--decide", "--port", str(port := free_port())]
    process = subprocess.Popen(command, stderr=terminal, cwd=tmp_path)
    cleanup.callback(process.kill)
    eventually(lambda: is_listening(port))
    os.close(terminal)
    os.close(window)
    process.send_signal(signal.SIGHUP)
    process.wait(30)
    assert process.returncode != -signal.SIGHUP  # it shut down in order


def test_a_worker_that_cannot_start_says_why_and_is_tried_again(serve, tmp_path):
    _, server = serve("public = true", 2)
    assert httpx.get(server.url, timeout=60).is_success
    with closing(sqlite3.connect(tmp_path / "comporta.db")) as database:
        database.execute("PRAGMA user_version = 99")
        kill_workers(server)
        eventually(lambda: "A worker cannot start" in server.log.read_text())
        database.execute("PRAGMA user_version = 3")
    assert httpx.get(server.url, timeout=60).is_success
    assert "Traceback" not in server.log.read_text()


def test_ctrl_c_while_workers_start_prints_no_traceback(tmp_path):
    (tmp_path / "comporta.toml").write_text("public = true")
    # Each worker stays in its imports until the signal has been sent.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if '--multiprocessing-fork' in sys.argv:\n"
        f"    open(f'{tmp_path}/starting-{{os.getpid()}}', 'w').close()\n"
        f"    while not os.path.exists('{tmp_path}/sent'):\n"
        "        time.sleep(0.01)\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    upstream = f"http://127.0.0.1:{free_port()}"
    with gateway_process(
        tmp_path / "comporta.toml", upstream, "--workers", 2, env={"PYTHONPATH": path}
    ) as server:
        eventually(lambda: len(list(tmp_path.glob("starting-*"))) == 2)
        os.killpg(server.process.pid, signal.SIGINT)
        (tmp_path / "sent").touch()
        assert server.process.wait(30) == 0
    assert [line for line in server.log.read_text().splitlines() if "INFO" not in line] == []
