"""The routes that Comporta answers itself."""

import json

from comporta.engine.admission import Admission, Answer
from comporta.engine.admit import Responder
from comporta.engine.usage import read_usage
from comporta.flow import Flow
from comporta.stores.base import PING

_JSON = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]


def _usage(admission: Admission, now: float) -> Flow[Answer]:
    assert admission.principal
    usage = yield from read_usage(admission.principal, now)
    return admission.respond(
        200, _JSON, json.dumps(usage.document(admission.policy.dialect.language)).encode()
    )


def _probe(admission: Admission, now: float) -> Flow[Answer]:
    if admission.route.serves == "ready":
        yield PING
    return admission.respond(200, _JSON, b'{"status": "ok"}')


RESPONDERS: dict[str, Responder] = {"usage": _usage, "live": _probe, "ready": _probe}
