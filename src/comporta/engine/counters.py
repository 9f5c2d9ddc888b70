"""How counters of use are named, and how long they are kept. This is part of the stored format."""

from hashlib import blake2b

USAGE_KEPT = 400 * 86400
HELD = ":held"  # after a counter's name, that of the leases of the requests that are running


def digest_of(text: str) -> str:
    """Callers choose these values, so a name holds none of their text and has a fixed length."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def counter_name(subject: str, quota: str, label: str) -> str:
    return f"{subject}{quota}:quota:{label}"
