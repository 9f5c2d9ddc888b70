"""Chat completions through the gateway: beside a plain POST of the same bytes, and beside LiteLLM's proxy."""

import json
from dataclasses import replace

from bench.apps import PLENTY
from bench.chat_policy import ANSWER, MANY, POLICY, completion
from bench.gateway import comporta_serve, nginx
from bench.harness import LITELLM, OTHER_CORE, STORES, Bench, Contender, ratio
from comporta import Gate, Policy
from tests.support.processes import Server, free_port

_LITELLM_SECRET = "sk-only-for-the-benchmark"
# With these, LiteLLM fetches nothing from the internet and reports nothing.
_LITELLM_OFFLINE = [
    "LITELLM_TELEMETRY_DISABLED",
    "LITELLM_LOCAL_MODEL_COST_MAP",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS",
    "LITELLM_LOCAL_BLOG_POSTS",
    "LITELLM_LOCAL_POLICY_TEMPLATES",
]


def model_server(bench: Bench) -> Server:
    return nginx(bench, OTHER_CORE, f"default_type application/json; return 200 '{json.dumps(ANSWER)}';")


def plain_post(bench: Bench, kind: str, upstream: Server) -> tuple[Contender, str]:
    """Returns the store's URL too."""
    (policy := bench.scratch("policy.toml")).write_text(POLICY)
    store, secrets = bench.store(kind)
    gateway = comporta_serve(bench, policy, store, upstream)
    return Contender(f"a plain POST, {kind}", gateway, secrets, "/plain", "POST", completion(1000)), store


def _capped_secrets(store: str) -> list[str]:
    with Gate(Policy.from_toml(POLICY), store=store) as gate:
        caps = {"limit": PLENTY, "quotas": {"spend": f"{MANY}/month"}}
        return [gate.keys.create(f"account-{number}", **caps).secret for number in range(1000)]


def chat(bench: Bench) -> None:
    upstream = model_server(bench)
    for kind in STORES:
        plain, store = plain_post(bench, kind, upstream)
        metered = replace(plain, name="metered", path="/metered")
        priced = replace(plain, name="priced, with records", path="/priced")
        catalogue = replace(plain, name="the same, of 500 cases", path="/catalogue")
        capped = replace(priced, name="the same, with two caps", secrets=_capped_secrets(store))
        _race(bench, f"a 1 KB prompt, on {kind}", plain, metered, priced, catalogue, capped)
        large = [replace(each, body=completion(100_000)) for each in (plain, metered, priced)]
        _race(bench, f"a 100 KB prompt, on {kind}", *large)


def _race(bench: Bench, title: str, plain: Contender, *others: Contender) -> None:
    bench.race(f"A chat completion through the gateway, with {title}", [plain, *others])
    for each in others:
        ratio(f"{each.name}, against plain", each.rates, plain.rates)


def litellm(bench: Bench) -> None:
    """LiteLLM has no database here, so it keeps no budgets. It checks one secret, and prices each call."""
    upstream = model_server(bench)
    model = {"model": "openai/gpt-4o", "api_base": f"{upstream.url}/v1", "api_key": "unused"}
    settings = {"model_list": [{"model_name": "gpt-4o", "litellm_params": model}]}
    (config := bench.scratch("litellm.yaml")).write_text(json.dumps(settings))
    port = free_port()
    command = [LITELLM, "--config", config, "--host", "127.0.0.1", "--port", port]
    offline = dict.fromkeys(_LITELLM_OFFLINE, "True")
    proxy = bench.start(command, port, LITELLM_MASTER_KEY=_LITELLM_SECRET, LITELLM_LOG="ERROR", **offline)

    ours = []
    for kind in ("SQLite", "Redis"):
        plain, _ = plain_post(bench, kind, upstream)
        ours += [replace(plain, name=f"{path}, {kind}", path=f"/{path}") for path in ("metered", "priced")]
    peer = Contender("LiteLLM", proxy, [_LITELLM_SECRET], "/v1/chat/completions", "POST", longer_by=5)
    for size, name in ((1000, "1 KB"), (100_000, "100 KB")):
        contenders = [replace(each, body=completion(size)) for each in (*ours, peer)]
        bench.race(f"A chat completion with a {name} prompt, beside LiteLLM's proxy", contenders)
        for each in contenders[:-1]:
            ratio(f"{each.name}, against LiteLLM", each.rates, contenders[-1].rates)
