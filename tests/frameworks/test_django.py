"""The Django middleware, on real servers and in Django's own test clients."""

import asyncio
import io
import socket
import threading
from itertools import count
from uuid import uuid4

import httpx
import pytest
from asgiref.sync import async_to_sync
from django.core.asgi import get_asgi_application
from django.core.exceptions import PermissionDenied
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, modify_settings, override_settings
from django.urls import path
from django.utils.asyncio import async_unsafe
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View

import comporta
from comporta.django import limit
from comporta.frameworks.handlers import ABANDONED
from comporta.testing import MemoryGate
from tests.frameworks.asgi_sites import configure_django
from tests.frameworks.limited_sites import django_project, wsgi_client
from tests.support.edges import asgi_serving, code, read_until
from tests.support.processes import eventually
from tests.support.trips import trips_of

POLICY = {
    "plans": {"default": "100/minute", "visitor": "2/minute"},
    "quotas": {"jobs": "3/day", "tokens": {"limit": "100/day", "unit": "tokens"}},
    "api_keys": {"also_in": ["query.api_key"]},
    "routes": {
        "POST /jobs": {"quotas": ["jobs"], "max_body": 1_000_000},
        "POST /batch": {"batch": {"field": "", "max_items": 2}},
        "POST /stream": {"costs": {"tokens": {"reserve": 10}}, "limits": {"slots": {"concurrency": 1}}},
        "GET /me": {"anonymous": "visitor"},
    },
}
KEYED = {"idempotency-key": "one"}


@async_unsafe  # as the ORM is
def identify(request):
    if (team := getattr(request, "team", None)) == "banned":
        raise PermissionDenied
    return team


def authentication(get_response):
    def middleware(request):
        request.team = request.COOKIES.get("session", "").partition(".")[0]
        if "read-first" in request.headers:
            request.POST.get("anything")
        return get_response(request)

    return middleware


class EitherAuthentication(MiddlewareMixin):
    """Unlike the one above, it leaves the middleware below it async."""

    process_request = staticmethod(authentication(lambda _: None))


def job(request):
    files = {name: len(file.read()) for name, file in request.FILES.items()}
    size = None if request.content_type.startswith("multipart") else len(request.body)
    response = JsonResponse({"id": uuid4().hex, "files": files, "size": size})
    if "cookie" in request.GET:
        response.set_cookie("private", "1")
    return HttpResponse(status=400) if "fail" in request.GET else response


def me(request):
    return JsonResponse({"query": request.GET.dict(), "account": comporta.caller_of(request).account})


def stream(request):
    def chunks():
        yield b"one"
        comporta.charge(request, "tokens", 25)
        yield uuid4().hex.encode()

    async def async_chunks():
        for chunk in chunks():
            yield chunk

    return StreamingHttpResponse(async_chunks() if hasattr(request, "scope") else chunks())


URLS = [path("jobs", job), path("batch", job), path("me", me), path("stream", stream)]


@pytest.fixture
def project(cleanup):
    def start(urls=URLS, policy=POLICY, middleware=("EitherAuthentication",), identify=identify):
        gate = cleanup.enter_context(MemoryGate(policy))
        names = [name if "." in name else f"{__name__}.{name}" for name in middleware]
        cleanup.enter_context(django_project(gate, urls, names, **{"identify": identify} if identify else {}))
        return gate

    return start


@pytest.fixture(params=["wsgi", "asgi"])
def connect(request, cleanup):
    def start():
        if request.param == "wsgi":
            client = wsgi_client(get_wsgi_application())
        else:
            url = cleanup.enter_context(asgi_serving(get_asgi_application()))
            client = cleanup.enter_context(httpx.Client(base_url=url, verify=False, trust_env=False))
        client.headers["cookie"] = "session=acme.ana"
        return client

    return start


def remaining(gate, name):
    return next(each.remaining for each in gate.usage("acme").quotas if each.name == name)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_djangos_own_clients_pass_through_it(project, kind):
    gate, client = project(), kind()

    async def post_async(*given, **options):
        return await client.post(*given, **options)

    post = client.post if kind is Client else async_to_sync(post_async)
    assert post("/jobs").status_code == 401
    client.cookies["session"] = "acme"
    first, again = (post("/jobs", {"name": "x"}, headers=KEYED) for _ in range(2))
    assert first.json() == again.json() and again["Idempotent-Replayed"] == "true"
    assert again["RateLimit"] == '"default";r=98;t=60, "jobs";r=2;t=43200'
    assert post("/jobs?fail").status_code == 400 and remaining(gate, "jobs") == 2
    client.cookies["session"] = "banned"
    assert post("/jobs").status_code == 403


def test_a_stored_answer_goes_only_to_its_caller_and_holds_no_cookie(project, connect):
    project()
    client = connect()
    first, again = (client.post("/jobs?cookie", headers=KEYED, json={}) for _ in range(2))
    assert first.json() == again.json()
    assert "set-cookie" in first.headers and "set-cookie" not in again.headers
    other = client.post("/jobs?cookie", headers=KEYED | {"cookie": "session=acme.bia"}, json={})
    assert code(other) == "idempotency_key_reused"


@pytest.mark.parametrize("size", [10, 900_000])
@pytest.mark.parametrize("reader", ["the view", "csrf", "earlier middleware"])
def test_a_multipart_body_is_fingerprinted_whoever_reads_it_first(project, connect, reader, size):
    csrf = ["django.middleware.csrf.CsrfViewMiddleware"] * (reader == "csrf")
    project(middleware=[*csrf, "EitherAuthentication"])
    client, token = connect(), "a" * 32
    client.headers["cookie"] += f"; csrftoken={token}"
    headers = KEYED | ({"read-first": "1"} if reader == "earlier middleware" else {})

    def upload(content, **headers):
        return client.post(
            "/jobs", data={"csrfmiddlewaretoken": token}, files={"f": content}, headers=headers
        )

    first = upload(bytes(size), **headers)
    assert first.json()["files"] == {"f": size}
    assert upload(bytes(size), **headers).json() == first.json()
    assert code(upload(bytes(size - 1) + b"!", **headers)) == "idempotency_key_reused"
    assert code(upload(bytes(1_000_001), **headers | {"idempotency-key": "two"})) == "file_too_large"


def test_bodies_are_checked_before_the_view(project, connect):
    project()
    client = connect()
    assert client.post("/batch", json=[1, 2]).json()["size"] in (5, 6)
    assert code(client.post("/batch", json=[1, 2, 3])) == "batch_too_large"
    assert client.post("/jobs", content=bytes(1_000_000)).json()["size"] == 1_000_000
    assert code(client.post("/jobs", content=bytes(1_000_001))) == "file_too_large"


def test_a_stream_is_metered_stored_and_frees_its_slot(project, connect):
    gate, client = project(), connect()
    first, again = (client.post("/stream", headers=KEYED) for _ in range(2))
    assert first.content == again.content and len(first.content) == 35
    assert client.post("/stream").status_code == 200
    assert remaining(gate, "tokens") == 50


def test_a_stream_that_wsgi_closes_early_is_finished_for_its_idempotency_key(project):
    gate, client = project(), Client(headers={"cookie": "session=acme"})
    abandoned = client.post("/stream", headers=KEYED)
    assert next(iter(abandoned)) == b"one"
    abandoned.close()
    assert len(client.post("/stream", headers=KEYED).content) == 35 and remaining(gate, "tokens") == 75


def test_sync_middleware_below_it_and_an_async_identify(project, connect):
    async def identify_async(request):
        return request.COOKIES["session"]

    project(identify=identify_async)
    with override_settings(MIDDLEWARE=["comporta.django.GateMiddleware", f"{__name__}.authentication"]):
        client = connect()
        first, again = (client.post("/jobs", headers=KEYED, content=bytes(600_000)) for _ in range(2))
    assert first.json() == again.json() and first.json()["size"] == 600_000


def test_a_stream_that_is_cut_may_state_its_cost_as_it_ends(project):
    def view(request):
        def events():
            try:
                yield from [b"data: word\n\n"] * 9
            finally:
                comporta.charge(request, "tokens", 3)

        return StreamingHttpResponse(events(), content_type="text/event-stream")

    gate, client = project([path("stream", view)]), Client()
    client.cookies["session"] = "acme"
    answer = client.post("/stream")
    next(iter(answer))
    answer.close()
    assert remaining(gate, "tokens") == 97


def test_the_site_cache_gives_no_account_the_answer_of_another(project, connect):
    caching = [f"django.middleware.cache.{each}CacheMiddleware" for each in ("Update", "FetchFrom")]
    gate, client = project([path("cached", me)], {}, caching, identify=None), connect()
    answers = [
        client.get("/cached", headers={"x-api-key": gate.api_key(each)}) for each in ("acme", "globex")
    ]
    assert [each.json()["account"] for each in answers] == ["acme", "globex"]
    assert client.get("/cached").status_code == 401


def test_a_limit_on_a_base_class_leaves_the_checks_of_later_ones(project):
    @limit("1/minute")
    class Limited(View):
        def get(self, request):
            return HttpResponse()

    class Guarded(View):
        def dispatch(self, request):
            return HttpResponse(status=403)

    project([path("a", type("Both", (Limited, Guarded), {}).as_view())], {"public": True})
    assert [Client().get("/a").status_code for _ in range(2)] == [403, 429]


def test_a_browser_reads_a_refusal_whatever_headers_the_project_exposes(project):
    project(middleware=["corsheaders.middleware.CorsMiddleware"])
    with override_settings(CORS_ALLOW_ALL_ORIGINS=True, CORS_EXPOSE_HEADERS=["Content-Disposition"]):
        refusal = Client().post("/jobs", headers={"origin": "https://shop.example.com"})
    assert {"www-authenticate", "Content-Disposition"} <= set(
        refusal["access-control-expose-headers"].split(", ")
    )


def test_a_visitor_is_anonymous_unless_it_sends_credentials(project):
    project([path("me", lambda _: HttpResponse())], middleware=["authentication"])
    assert Client().get("/me", HTTP_X_NUMBER=1)["RateLimit"].startswith('"default";r=1;')
    assert Client().get("/me", headers={"authorization": "Bearer wrong"}).status_code == 401


def test_a_preflight_shows_nothing_of_a_view_that_takes_any_method(project, connect):
    project()
    asking = {"origin": "https://a.test", "access-control-request-method": "GET", "cookie": ""}
    answer = connect().options("/jobs", headers=asking)
    assert (answer.status_code, answer.content) == (200, b"")


def test_an_api_key_in_the_query_is_hidden_from_the_view(project, connect):
    secret = project(identify=None).api_key("acme")
    assert connect().get(f"/me?api_key={secret}&page=2").json() == {"query": {"page": "2"}, "account": "acme"}


@pytest.mark.parametrize("phase", ["view", "stream"])
def test_work_with_an_idempotency_key_is_finished_after_a_hang_up(project, cleanup, phase):
    waiting, go_on, runs = threading.Event(), threading.Event(), count(1)

    async def pause(here):
        if here == phase:
            waiting.set()
            await asyncio.to_thread(go_on.wait, 30)

    async def chunks():
        yield b"run "
        await pause("stream")
        yield b"%d" % next(runs)

    async def view(request):
        requests.append(request)
        await pause("view")
        return StreamingHttpResponse(chunks())

    requests = []
    project([path("slow", view)])
    url = cleanup.enter_context(asgi_serving(get_asgi_application()))
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(
            b"POST /slow HTTP/1.1\r\nhost: x\r\ncookie: session=acme\r\nidempotency-key: k\r\n\r\n"
        )
        assert waiting.wait(30)
    eventually(lambda: comporta.frameworks.handlers.admission_of(requests[0]).exchange._hung_up_at)
    go_on.set()

    def replay():
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
            head = "host: x\r\ncookie: session=acme\r\nidempotency-key: k\r\nconnection: close"
            connection.sendall(f"POST /slow HTTP/1.1\r\n{head}\r\n\r\n".encode())
            answer = read_until(connection)
        return None if b" 409 " in answer[:20] else answer

    answer = eventually(replay)
    assert answer.endswith(b"run 1") and b"idempotent-replayed" in answer.lower()


@pytest.fixture
def served(cleanup):
    def start(wrapped_in=None):
        if wrapped_in:
            cleanup.enter_context(override_settings(MIDDLEWARE=[]))
        app = get_asgi_application()
        app = comporta.asgi.GateMiddleware(app, gate=wrapped_in) if wrapped_in else app
        url = cleanup.enter_context(asgi_serving(app))
        return cleanup.enter_context(httpx.Client(base_url=url, verify=False, trust_env=False))

    return start


def hang_up(client, once, headers=""):
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(f"POST /a HTTP/1.1\r\nhost: x\r\n{headers}\r\n".encode())
        eventually(once)


def heard_of_hang_up(request):
    return comporta.frameworks.handlers.admission_of(request).exchange._hung_up_at


@pytest.mark.parametrize("place", ["listed", "listed before a sync one", "wrapped"])
def test_a_hang_up_does_not_hide_a_failure_from_a_guard(project, served, cleanup, place):
    requests = []

    @limit("1/hour", counts=[401])
    async def login(request):
        requests.append(request)
        while "last" not in request.GET and not heard_of_hang_up(request):
            await asyncio.sleep(0.005)
        return HttpResponse(status=401)

    gate = project([path("a", login)], {"public": True})
    if "sync" in place:
        cleanup.enter_context(modify_settings(MIDDLEWARE={"append": f"{__name__}.authentication"}))
    client = served(place == "wrapped" and gate)
    hang_up(client, lambda: requests)
    eventually(lambda: client.post("/a?last").headers["retry-after"] == "3600")
    assert len(requests) == 1


def test_a_sync_view_keeps_its_slot_after_a_hang_up(project, served, cleanup):
    requests, leave = [], threading.Event()

    @limit(concurrency=1)
    def view(request):
        requests.append(request)
        assert len(requests) > 1 or leave.wait(30)
        return HttpResponse()

    gate, client = project([path("a", view)], {"public": True}), served()
    cleanup.callback(leave.set)
    hang_up(client, lambda: requests)
    eventually(lambda: heard_of_hang_up(requests[0]))
    assert client.get("/unknown").status_code == 404  # the server's loop has turned
    gate.housekeeper.run_now()
    assert client.post("/a").status_code == 429
    leave.set()
    eventually(lambda: client.post("/a").status_code == 200)


def test_a_slot_that_is_taken_after_a_hang_up_is_freed(project, served):
    requests = []

    def team(request):
        requests.append(request)
        eventually(lambda: len(requests) > 1 or ABANDONED in request.scope)
        return "red"

    @limit(concurrency=1, per=team)
    async def view(request):
        return HttpResponse()

    project([path("a", view)], {"public": True})
    client = served()
    hang_up(client, lambda: requests)
    eventually(lambda: comporta.frameworks.handlers.admission_of(requests[0]).exchange)
    eventually(lambda: client.post("/a").status_code == 200)


@pytest.mark.parametrize("phase", ["view", "stream"])
def test_silent_work_hears_of_a_hang_up_in_the_end(project, served, phase):
    waiting, stopped = threading.Event(), threading.Event()

    async def silence():
        try:
            waiting.set()
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async def chunks():
        yield await silence()

    async def view(request):
        return await silence() if phase == "view" else StreamingHttpResponse(chunks())

    routes = {"/a": {"quotas": ["jobs"]}}
    gate = project([path("a", view)], POLICY | {"timeouts": {"upstream": "0.05s"}, "routes": routes})
    hang_up(
        served(), waiting.is_set, "cookie: session=acme\r\n" + "idempotency-key: k\r\n" * (phase == "stream")
    )
    eventually(lambda: gate.clock.advance(1) or stopped.is_set())


def test_a_hang_up_on_an_event_stream_stops_it_and_frees_its_slot(project, cleanup):
    stopped = threading.Event()

    async def events():
        try:
            yield b"data: 1\n\n"
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @limit(concurrency=1)
    async def view(request):
        return StreamingHttpResponse(events(), content_type="text/event-stream")

    project([path("events", view)], {"public": True})
    url = cleanup.enter_context(asgi_serving(get_asgi_application()))
    client = cleanup.enter_context(httpx.Client(base_url=url, verify=False, trust_env=False))

    def status():
        with client.stream("GET", "/events") as response:
            return response.status_code

    with client.stream("GET", "/events"):
        assert status() == 429
    assert stopped.wait(30) and eventually(lambda: status() == 200)


Page = int


def views_of_every_kind():
    from ninja import NinjaAPI
    from ninja.streaming import JSONL
    from rest_framework.response import Response
    from rest_framework.routers import DefaultRouter
    from rest_framework.viewsets import ViewSet

    @limit("1/minute")
    class Whole(View):
        def get(self, request):
            return HttpResponse()

    class Inheriting(Whole): ...

    @limit("1/minute")
    class WholeAsync(View):
        async def get(self, request):
            return HttpResponse()

    @method_decorator(limit("1/minute"), name="get")
    class Decorated(View):
        def get(self, request):
            return HttpResponse()

    class Things(ViewSet):
        authentication_classes = permission_classes = ()

        @limit("1/minute", per=lambda request: request.query_params.get("team", ""))
        def list(self, request, format=None):
            return Response([])

    ninja, router = NinjaAPI(urls_namespace=uuid4().hex), DefaultRouter()
    router.register("things", Things, "things")

    @ninja.get("/sync")
    @limit("1/minute")
    def typed(request, page: int = 1):
        return page

    @ninja.get("/async")
    @limit("1/minute", per=async_unsafe(lambda request: "all"))
    async def typed_async(request, page: int = 1):
        return page

    @ninja.get("/quoted")
    @limit("1/minute")
    def quoted(request: "Unimported", page: "Page" = 1):  # noqa: F821
        return page

    @ninja.get("/stream", response=JSONL[int])
    @limit("1/minute")
    async def streamed(request):
        yield 1

    classes = [path(each.__name__, each.as_view()) for each in (Whole, Inheriting, WholeAsync, Decorated)]
    return [*classes, *router.urls, path("ninja/", ninja.urls)]


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
def test_the_decorator_fits_classes_rest_framework_and_ninja(project, connect):
    configure_django()
    with override_settings(REST_FRAMEWORK={"UNAUTHENTICATED_USER": None}):
        get_wsgi_application()
        project(views_of_every_kind(), {"public": True})
        client = connect()
        for url in ("Whole", "Inheriting", "WholeAsync", "Decorated", "things/", "ninja/sync", "ninja/async"):
            assert [client.get(f"/{url}").status_code for _ in range(2)] == [200, 429], url
        assert [client.get("/ninja/quoted?page=2").status_code for _ in range(2)] == [200, 429]
        assert [client.get("/ninja/stream").status_code for _ in range(2)] == [200, 429]
        assert code(client.get("/things.json")) == "rate_limit_exceeded"
        assert client.get("/things/?team=red").status_code == 200


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ({"polcy": {}}, "Did you mean 'policy'"),
        ({"policy": {}, "identify": "no.such.function"}, "COMPORTA.identify: cannot be imported"),
        ({"policy": 3}, "COMPORTA.policy: must be"),
    ],
)
def test_a_bad_setting_stops_the_start(setting, problem):
    with (
        django_project(None, []),
        override_settings(COMPORTA=setting),
        pytest.raises(comporta.PolicyError, match=problem),
    ):
        get_wsgi_application()


def test_a_small_body_is_read_first_and_left_for_the_view(project, connect):
    gate, client = project(policy=POLICY | {"quotas": {}, "routes": {}}), connect()
    client.post("/jobs")
    with trips_of(gate) as changes:
        assert client.post("/jobs", headers=KEYED, content=b"12345").json()["size"] == 5
        upload = client.post("/jobs", headers={"idempotency-key": "two"}, files={"a": b"123"})
    assert (upload.json()["files"], len(changes)) == ({"a": 3}, 4)


def test_a_small_body_that_times_out_is_not_waited_for_again(project):
    class Stalling(io.BytesIO):
        """Like a socket, it has more to give after a timeout."""

        has_timed_out = False

        def read(self, size):
            if self.has_timed_out:
                return super().read(size)
            self.has_timed_out = True
            super().read(2)
            raise TimeoutError

    project()
    headers = {"cookie": "session=acme.ana", **KEYED}
    stream = {"wsgi.input": Stalling(b"12345POST /next")}
    assert Client().post("/jobs", b"12345", "text/plain", headers=headers, **stream).status_code == 408
