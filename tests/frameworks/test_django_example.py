"""The example SaaS, on real workers and PostgreSQL."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from uuid import uuid4

import httpx
import pytest
from starlette.testclient import TestClient

from comporta import Gate
from comporta.admin import admin_app
from tests.frameworks.test_examples import copy_of
from tests.frameworks.workers import SECRET_KEY, serving
from tests.support.edges import code
from tests.support.postgres import PASSWORD
from tests.support.processes import comporta_command

TOKEN = "a-token-for-the-example-tests"
# The same project with the gate around it, and with connections that are kept between requests.
WRAPPED = """
from django.conf import settings
from saas import asgi, wsgi
from rest_framework.authtoken.models import Token
import comporta

def identify(headers):
    return Token.objects.get(key=headers["authorization"].split()[1]).user.organisation.slug

settings.MIDDLEWARE = []
gate = comporta.Gate("comporta.toml", identify=identify)
for_wsgi = comporta.wsgi.GateMiddleware(type(wsgi.application)(), gate=gate)
for_asgi = comporta.asgi.GateMiddleware(type(asgi.application)(), gate=gate)
"""


def manage(directory, *words, **env):
    env = {**os.environ, "SECRET_KEY": SECRET_KEY, **env}
    command = [sys.executable, "manage.py", *words]
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def project(postgres, tmp_path_factory):
    directory, name = copy_of("django", tmp_path_factory.mktemp("saas")), f"saas_{uuid4().hex}"
    postgres.sql(f"CREATE DATABASE {name} OWNER api")
    env = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGUSER": "api", "PGPASSWORD": PASSWORD}
    env["PGDATABASE"] = name
    with (directory / "saas/settings.py").open("a") as settings:
        settings.write('DATABASES["default"]["CONN_MAX_AGE"] = None\n')
        settings.write('PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]\n')
    views = directory / "saas/views.py"
    views.write_text(views.read_text().replace("/hour", "/8000h"))
    (directory / "wrapped.py").write_text(WRAPPED)
    assert (done := manage(directory, "migrate", **env)).returncode == 0, done.stderr
    drop = f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
    return SimpleNamespace(
        directory=directory,
        env=env,
        sql=lambda statement: postgres.sql(statement, name),
        drop_connections=lambda: postgres.sql(drop),
    )


def client_of(cleanup, project, workers, target):
    server = cleanup.enter_context(serving(workers, target, project.directory, **project.env))
    return cleanup.enter_context(httpx.Client(base_url=server.url, timeout=60, verify=False, trust_env=False))


def assert_it_outlives_a_dropped_connection(client, project):
    assert client.get("/v1/me").status_code == 200
    assert project.drop_connections()
    statuses = [client.get("/v1/me").status_code for _ in range(8)]
    assert statuses[-2:] == [200, 200], statuses


@pytest.mark.parametrize(
    ("workers", "target"), [("forked", "saas.wsgi"), ("uvicorn", "saas.asgi:application")]
)
def test_its_organisations_are_served_listed_and_billed(project, cleanup, workers, target):
    client, name = client_of(cleanup, project, workers, target), workers
    ana, bia = ({"email": f"{user}@{name}.example", "password": "correct-horse"} for user in ("ana", "bia"))
    token = client.post("/signup", json=ana | {"organisation": name}).json()["token"]
    as_ana = {"authorization": f"Bearer {token}"}
    assert client.post("/v1/users", json=bia, headers=as_ana).status_code == 201
    guesses = [client.post("/login", data=ana | {"password": "guess"}).status_code for _ in range(6)]
    assert guesses == [401] * 5 + [429]
    as_bia = {"authorization": "Bearer " + client.post("/login", json=bia).json()["token"]}
    assert client.get("/v1/me", headers={"authorization": "Bearer wrong"}).status_code == 401

    def report(headers, **more):
        return client.post("/v1/reports", json={"title": "January"}, headers=headers | more)

    keyed = [report(who, **{"idempotency-key": "one"}).json()["id"] for who in (as_ana, as_ana, as_bia)]
    assert keyed[0] == keyed[1] != keyed[2]
    assert [report(as_bia).status_code for _ in range(3)] == [201] * 3
    assert code(report(as_ana)) == "monthly_quota_exceeded"
    project.sql(f"UPDATE saas_organisation SET plan = 'team' WHERE slug = '{name}'")
    assert report(as_ana).status_code == 201

    client.headers.update(as_ana)
    assert client.post("/v1/uploads", content=iter([bytes(100_000)] * 3)).json() == {"size": 300_000}
    assert code(client.post("/v1/uploads", content=iter([bytes(100_000)] * 30))) == "file_too_large"
    assert code(client.post("/v1/uploads", content=bytes(20_000_000))) == "file_too_large"
    assert_it_outlives_a_dropped_connection(client, project)

    with Gate(project.directory / "comporta.toml") as gate:
        admin = TestClient(admin_app(gate, TOKEN), headers={"authorization": f"Bearer {TOKEN}"})
        listed = admin.get("/api/accounts").json()["accounts"]
    assert (name, "team") in [(each["name"], each["plan"]) for each in listed]
    rows = json.loads(comporta_command("statement", name, "--json", cwd=project.directory).stdout)
    assert {row["quota"]: row["used"] for row in rows} == {"reports": 6, "uploaded": 300}


@pytest.mark.parametrize(("workers", "target"), [("single", "for_wsgi"), ("single-uvicorn", "for_asgi")])
def test_an_identify_outside_django_outlives_a_dropped_connection(project, cleanup, workers, target):
    user = f"INSERT INTO saas_organisation (slug, plan) VALUES ('{target}', 'default') RETURNING id"
    columns = "password, is_superuser, username, first_name, last_name, email, is_staff, is_active"
    values = f"'', false, '{target}', '', '', '', false, true, now(), {project.sql(user)[0][0]}"
    ((user,),) = project.sql(
        f"INSERT INTO saas_user ({columns}, date_joined, organisation_id) VALUES ({values}) RETURNING id"
    )
    project.sql(f"INSERT INTO authtoken_token (key, created, user_id) VALUES ('{target}', now(), {user})")
    client = client_of(cleanup, project, workers, f"wrapped:{target}")
    client.headers.update({"authorization": f"Bearer {target}", "connection": "close"})
    assert_it_outlives_a_dropped_connection(client, project)


def test_its_own_tests_pass_and_check_finds_a_route_with_no_view(tmp_path):
    with (copy_of("django", tmp_path) / "comporta.toml").open("a") as policy:
        policy.write('[routes."POST /v1/reprots"]\nmax_body = "1MB"\n')
    done = manage(tmp_path, "test")
    assert done.returncode == 0 and "Ran 2 tests" in done.stderr, done.stderr
    assert "(comporta.W002) The policy's route 'POST /v1/reprots' matches no view." in done.stderr
    assert done.stderr.count("(comporta.") == 1 and not (tmp_path / "comporta.db").exists()
