TOKEN = "a-token-that-is-long-enough-for-tests"
AUTHORIZED = {"authorization": f"Bearer {TOKEN}"}

POLICY = """
[plans]
default = "4/minute"
business = { limit = "100/minute", quotas = { reports = "20/day" } }

[sandbox]
divide_by = 2

[quotas]
reports = "2/day"

[routes."POST /reports"]
quotas = ["reports"]

[routes."GET /private"]
scope = "private:read"
"""

AWKWARD_NAMES = [
    "..",
    "a/b/../c",
    "50% off? #1 & more+",
    "Açaí 株式会社",
    '<img src=x onerror="document.title=1">',
    "'; DROP TABLE records; --",
]
