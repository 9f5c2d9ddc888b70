"""The named upstreams to which a gateway sends its routes."""

from comporta.policy import values
from comporta.policy.table import Table


def read_upstreams(root: Table) -> dict[str, tuple[str, ...]]:
    """The URLs that share each name's load."""
    named, upstreams = root.table("upstreams", None), {}
    for name in named:
        table = named.table(name, "urls")
        upstreams[name] = tuple(dict.fromkeys(table.need("urls", values.each(values.upstream))))
        if not upstreams[name]:
            table.fail("urls", 'needs at least one URL, such as "http://127.0.0.1:8000".')
    return upstreams
