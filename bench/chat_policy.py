"""The policy, the request and the answer of the metered rows."""

import json

from bench.apps import PLENTY

_PRICE = '{ settle = "openai", weights = { input = 2.5, cached = 0.25, output = 10 } }'
MANY = "1000000000000"


def _priced_route(path: str, cases: int) -> str:
    """Each request names the model of the last case."""
    names = [*(f"model-{number}" for number in range(cases - 1)), "gpt-4o*"]
    lines = [f'cases."{name}".costs.microusd = {_PRICE}' for name in names]
    return "\n".join([f'[routes."POST {path}"]', 'choose_by = "body.model"', *lines, ""])


POLICY = f"""
origin.limit = "{PLENTY}"
plans.default = "{PLENTY}"
quotas.tokens = {{ limit = "{MANY}/month", unit = "tokens" }}
quotas.spend = {{ limit = "{MANY}/month", unit = "microusd", keep_records = "35d" }}
routes."POST /plain" = {{}}
routes."POST /metered".costs.tokens = "openai"
{_priced_route("/priced", 3)}
{_priced_route("/catalogue", 500)}
"""
ANSWER = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1894708800,
    "model": "gpt-4o",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "A reply. " * 20}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 250, "completion_tokens": 60, "total_tokens": 310},
}


def completion(size: int) -> bytes:
    """A request whose prompt has about `size` bytes."""
    line = 'Say what "this line" means.\n'
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": line * (size // len(line))},
    ]
    return json.dumps({"model": "gpt-4o", "messages": messages, "max_tokens": 200}).encode()
