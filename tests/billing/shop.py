"""An API that sells tokens, called in this process, so that a test can leave a request running."""

from wsgiref.util import setup_testing_defaults

import comporta
from comporta import Gate
from comporta.wsgi import GateMiddleware
from tests.support.edges import as_policy

DAY, RESERVED = 86400, 10


def policy(default="100/month", quota="tokens"):
    return as_policy(f"""
    timezone = "America/Sao_Paulo"
    quotas.{quota} = {{ limit = "{default}", unit = "tokens" }}
    plans.default = "unlimited"
    plans.small = {{ limit = "unlimited", quotas.{quota} = "40/month" }}
    plans.pro = {{ limit = "unlimited", quotas.{quota} = {{ limit = "150/month", overage = 60 }} }}
    plans.daily = {{ limit = "unlimited", quotas.{quota} = {{ limit = "30/day", overage = 20 }} }}
    routes."POST /".costs.tokens = {{ reserve = {RESERVED} }}
    """)


class Cut(Exception):
    pass


def application(environ, start_response):
    outcome = environ["test.outcome"]
    start_response("500 Failed" if outcome == "error" else "200 OK", [("content-type", "text/plain")])
    yield b"begun"
    if outcome == "cut":
        raise Cut
    if outcome != "error":
        comporta.charge(environ, "tokens", outcome)
    yield b"ended"


class Shop:
    def __init__(self, store, clock, **settings):
        self.gate, self.clock = Gate(policy(), store=store, clock=clock), clock
        self.gate.accounts.create("acme", **settings)
        self._secret = self.gate.keys.create("acme").secret
        self._app = GateMiddleware(application, gate=self.gate)

    def begin(self, outcome):
        """`outcome` is a cost, "error" or "cut". Returns what finishes it, or None if it is refused."""
        environ = {"REQUEST_METHOD": "POST", "HTTP_X_API_KEY": self._secret, "test.outcome": outcome}
        statuses = []
        setup_testing_defaults(environ)
        answer = self._app(environ, lambda status, *_: statuses.append(status[:3]))
        chunks = iter(answer)
        next(chunks)

        def finish():
            try:
                list(chunks)
            except Cut:
                pass
            finally:
                getattr(answer, "close", bool)()

        assert statuses[0] in ("200", "500", "429", "422", "403")
        return finish if statuses[0] in ("200", "500") else finish()

    def call(self, outcome):
        finish = self.begin(outcome)
        return finish is not None and finish() is None

    def month(self, **options):
        (row,) = self.gate.statement("acme", **options)
        return row.used, row.included, row.credits, row.overage

    def balance(self):
        return sum(each.left for each in self.gate.credits.list("acme"))
