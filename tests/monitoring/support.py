from prometheus_client.parser import text_string_to_metric_families

from comporta.engine.request import Request
from comporta.monitoring.history import SPANS, read_history
from comporta.monitoring.prometheus import exposition
from comporta.stores.flows import run

ROOMY = {"origin": {"limit": "1000000/minute"}, "plans": {"default": "1000000/minute"}}


def admit(gate, account="acme", path="/", peer="192.0.2.1", query=b""):
    request = Request("GET", path, None, query, [], peer)
    return run(gate.engine.admit(request, lambda _: account), gate.store)


def refuse(gate, count=1, account="acme", path="/private"):
    """Ask for a path that needs a scope, and return the id of the last refusal."""
    answers = [admit(gate, account, path).answer for _ in range(count)]
    return dict(answers[-1].headers)[b"x-request-id"].decode()


def samples(gate):
    families = text_string_to_metric_families(exposition(gate.store, gate.policy).decode())
    return {
        " ".join([sample.name.removeprefix("comporta_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def history(gate, span="1h", account=None):
    subject = run(gate.principal(account), gate.store).subject if account else ""
    points = read_history(gate.store, SPANS[span], subject).values()
    return [{name: count for name, count in each.items() if count} for each in points if any(each.values())]


def a_second_passes(clock, *gates):
    clock.advance(1)
    for gate in gates:
        gate.housekeeper.run_now()


def rows(why):
    return [(each.limit, each.route, each.code, each.count) for each in why.refusals]
