"""Runs the gateway under uvicorn, in one worker or several."""

import gc
import json
import logging.config
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import uvicorn

from comporta.asgi import GateMiddleware
from comporta.errors import ComportaError, PolicyError
from comporta.gate import Gate
from comporta.gateway.protocol import BoundedProtocol
from comporta.gateway.proxy import Proxy
from comporta.gateway.websocket import MAX_MESSAGE
from comporta.policy import Policy, read_policy_file

_log = logging.getLogger("comporta")

_WORKER_SETTINGS = "COMPORTA_WORKER"
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "plain"},
        "bare": {"class": "logging.StreamHandler"},  # for lines that are JSON from end to end
    },
    "loggers": {
        "comporta": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
        "comporta.refusals": {"handlers": ["bare"], "level": "INFO", "propagate": False},
        "uvicorn": {"handlers": ["stderr"], "level": "WARNING", "propagate": False},
    },
}


def gateway(gate: Gate, upstream: str) -> GateMiddleware:
    return GateMiddleware(Proxy(gate, upstream), gate=gate)


def server_options(policy: Policy) -> dict[str, Any]:
    return {
        "http": BoundedProtocol,
        "interface": "asgi3",
        "proxy_headers": False,  # the policy's trusted_proxies decides whom to believe
        "server_header": False,
        "access_log": False,
        "lifespan": "on",
        "ws_max_size": MAX_MESSAGE,
        "timeout_keep_alive": policy.timeouts.idle,
        "timeout_graceful_shutdown": policy.timeouts.shutdown,
    }


def serve(
    policy_file: Path,
    store: str | None,
    upstream: str,
    host: str,
    port: int,
    workers: int,
    alongside: Callable[[Gate], AbstractContextManager[object]] = nullcontext,
) -> None:
    """`alongside` is entered with this process's gate for as long as the gateway runs."""
    text = read_policy_file(policy_file)
    policy = Policy.from_toml(text, str(policy_file))
    logging.config.dictConfig(_LOGGING)
    options = {"host": host, "port": port, "log_config": _LOGGING, **server_options(policy)}
    with Gate(policy, store=store, beside=policy_file.parent) as gate:  # a bad store stops us here, once
        if workers > 1 and not gate.store.shared:
            raise ComportaError(
                "Each worker would count alone in memory://. Use SQLite or Redis, or one worker."
            )
        gate.follow(policy_file, text)
        if workers > 1:
            gate.store.close()  # a supervisor holds no connection unless `alongside` uses one
        with alongside(gate):
            _log.info("Serving on http://%s:%d with %d worker%s.", host, port, workers, "s" * (workers > 1))
            if workers == 1:
                uvicorn.run(_as_worker(gate, upstream), workers=1, **options)
            else:
                settings = {"file": str(policy_file), "text": text, "store": store, "upstream": upstream}
                _supervise(workers, settings, options)


def _as_worker(gate: Gate, upstream: str) -> GateMiddleware:
    # The process is ours. By default the collector would walk every request in flight many times over.
    gc.freeze()
    gc.set_threshold(10_000)
    return gateway(gate, upstream)


def _supervise(workers: int, settings: dict[str, Any], options: dict[str, Any]) -> None:
    with tempfile.NamedTemporaryFile("w", prefix="comporta-") as file:
        json.dump(settings, file)
        file.flush()
        os.environ[_WORKER_SETTINGS] = file.name
        uvicorn.run(
            f"{__name__}:start_worker",
            factory=True,
            workers=workers,
            timeout_worker_healthcheck=30,
            **options,
        )


def start_worker() -> GateMiddleware:
    settings = json.loads(Path(os.environ[_WORKER_SETTINGS]).read_text())
    file = Path(settings["file"])
    try:
        gate = Gate.from_file(file, store=settings["store"])
    except PolicyError as error:  # a worker that replaces a dead one must start, whatever the file holds now
        _log.error("This worker uses the policy that the gateway started with. %s", error)
        gate = Gate(Policy.from_toml(settings["text"]), store=settings["store"], beside=file.parent)
        gate.follow(file, settings["text"])
    return _as_worker(gate, settings["upstream"])
