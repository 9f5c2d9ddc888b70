"""The words in which `check` and `explain` state a rule."""

from comporta.bodies import BodyRules
from comporta.policy.limits import Limit


def counted_per(limit: Limit) -> str:
    names = (each if isinstance(each, str) else "a function" for each in limit.per or ())
    return f"per {' and '.join(names) or 'route'}"


def body_caps(rules: BodyRules) -> dict[str, str]:
    """Each cap in force, by the name of its setting. Those that the policy leaves out have defaults."""
    caps = {}
    if (most := rules.content_cap("application/json")) is not None:
        caps["max_body" if rules.zip or most == rules.max_body else "max_json"] = f"body {most:,} bytes"
    if "max_json" in caps and rules.max_body is not None:
        caps["max_body"] = f"multipart files {rules.max_body:,} bytes"
    if rules.zip:
        caps["zip.max_files"] = f"ZIP {rules.zip.file_cap:,} files"
        caps["zip.max_expanded"] = f"ZIP {rules.zip.expanded_cap:,} bytes expanded"
        if rules.zip.max_ratio:
            caps["zip.max_ratio"] = f"ZIP {rules.zip.max_ratio:g} times its size"
    if rules.batch:
        caps["batch.max_items"] = f"batch {rules.batch.max_items:,} items"
    if rules.period:
        caps["period.max_months"] = f"period {rules.period.max_months:,} months"
    return caps
