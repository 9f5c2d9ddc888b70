"""What samples/format-1.sqlite and format-1.jsonl hold. Version 0.1.0 wrote them."""

POLICY = 'quotas.q = "3/day"\nroutes."POST /a".quotas = ["q"]'
ACTIVE, REVOKED = "sample-secret-that-is-active", "sample-secret-that-is-revoked"


def fill(api):
    account = api.gate.accounts.create("ação & cia", limit="7/minute").name
    for secret in (ACTIVE, REVOKED):
        api.gate.keys.import_secret(account, secret)
    api.gate.keys.revoke(REVOKED)
    api.call("POST /a", {"x-status": "201", "x-size": "256"}, secret=ACTIVE, key="first", content=b"body")
    api.call("POST /a", secret=ACTIVE)
    return api
