"""The gateway beside nginx with limit_req, both in front of one fast upstream."""

from pathlib import Path

from bench.apps import PLENTY
from bench.harness import OTHER_CORE, SERVER_CORE, Bench, Contender, ratio
from tests.support.processes import COMPORTA, Server, free_port, program

_POLICY = f"""
origin.limit = "{PLENTY}"
plans.default = "{PLENTY}"
routes."GET /v1/items/{{id}}".limits.items = "{PLENTY}"
"""
_NGINX = """
daemon off; master_process off; pid {home}/pid; events {{}}
http {{
    access_log off; keepalive_requests 100000000;
    client_body_temp_path {home}; proxy_temp_path {home};
    fastcgi_temp_path {home}; uwsgi_temp_path {home}; scgi_temp_path {home};
    {outside}
    server {{ listen 127.0.0.1:{port}; location / {{ {inside} }} }}
}}
"""
_ZONES = {"origin": "$binary_remote_addr", "account": "$http_x_api_key", "route": "items$http_x_api_key"}


def nginx(bench: Bench, core: str, inside: str, outside: str = "") -> Server:
    port, home = free_port(), bench.scratch("nginx")
    home.mkdir()
    (home / "conf").write_text(_NGINX.format(home=home, port=port, inside=inside, outside=outside))
    return bench.start([program("nginx"), "-c", home / "conf", "-e", "stderr"], port, core)


def nginx_proxy(bench: Bench, upstream: Server) -> Server:
    outside = (
        f"upstream api {{ server 127.0.0.1:{upstream.port}; keepalive 64; keepalive_requests 100000000; }}"
    )
    inside = 'proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection "";'
    inside += "client_max_body_size 0; proxy_request_buffering off; add_header RateLimit-Policy default;"
    for zone, variable in _ZONES.items():
        outside += f"limit_req_zone {variable} zone={zone}:10m rate=1000000r/s;"
        inside += f"limit_req zone={zone} burst=100000 nodelay;"
    return nginx(bench, SERVER_CORE, inside, outside)


def comporta_serve(bench: Bench, policy: Path, store: str, upstream: Server) -> Server:
    port = free_port()
    options = ["--policy", policy, "--store", store, "--upstream", upstream.url, "--port", port]
    return bench.start([*COMPORTA, "serve", *options], port)


def gateway(bench: Bench) -> None:
    upstream = nginx(bench, OTHER_CORE, """default_type application/json; return 200 '{"id": "1"}';""")
    (policy := bench.scratch("policy.toml")).write_text(_POLICY)
    contenders = []
    for kind in ("SQLite", "Redis"):
        store, secrets = bench.store(kind)
        contenders.append(
            Contender(f"Comporta, {kind}", comporta_serve(bench, policy, store, upstream), secrets)
        )
    peer = Contender("nginx with limit_req", nginx_proxy(bench, upstream), secrets)
    bench.race("Gateway", [*contenders, peer])
    for each in contenders:
        ratio(f"{each.name}, against nginx", each.rates, peer.rates)
