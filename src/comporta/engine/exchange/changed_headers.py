"""The headers that an exchange changes in the request and in the answer."""

from urllib.parse import quote

from comporta import bodies
from comporta.dialects.writing import DIGEST_HEADERS, EXACT_BYTES_HEADERS, Header
from comporta.engine.context import Context
from comporta.engine.correlation import request_id_of
from comporta.engine.exchange.request_body import RequestBody

_UNTRUE_AFTER_FILTERING = (b"content-length", *EXACT_BYTES_HEADERS)


def changes_to_request(
    context: Context, body: RequestBody | None, reads_answer: bool
) -> dict[bytes, bytes | None]:
    """The headers that the application gets in place of the caller's. None removes a header.

    `reads_answer` says that Comporta will read the answer, which must then be in a coding that it knows.
    """
    request = context.request
    changes: dict[bytes, bytes | None] = {}
    if reads_answer and (accepted := request.headers.get(b"accept-encoding")) is not None:
        readable = _readable_codings(accepted)
        if readable != accepted:
            changes[b"accept-encoding"] = readable
    if context.rules and context.rules.route.costs:
        # These ids let the application match its own logs to the usage records.
        changes[b"comporta-request-id"] = request_id_of(request)
        changes[b"comporta-api-key-id"] = _api_key_id(context)
    if body and body.edit:  # The caller's digests and length are not true of the edited body.
        changes |= dict.fromkeys(DIGEST_HEADERS)
        if b"content-length" in request.headers:
            changes[b"content-length"] = b"%d" % (body.received + body.edit.growth)
    return changes


def _readable_codings(accepted: bytes) -> bytes:
    """Leaves out of an Accept-Encoding header the codings that Comporta cannot decode."""
    codings = [coding.strip() for coding in accepted.decode("latin-1").split(",")]
    readable = [
        coding for coding in codings if coding.partition(";")[0].strip().lower() in bodies.READABLE_ENCODINGS
    ]
    if readable == codings:
        return accepted
    return ", ".join(readable).encode("latin-1") or b"identity"


def _api_key_id(context: Context) -> bytes | None:
    api_key_id = context.principal.caller.api_key_id if context.principal else None
    if not api_key_id:
        return None
    text = str(api_key_id)
    # Our own ids need no escaping, and `quote` is slow.
    return (text if text.isascii() and text.isidentifier() else quote(text, errors="replace")).encode()


def for_filtered_answer(headers: list[Header]) -> list[Header]:
    """Drops the headers that describe an answer's exact bytes, since the caller gets other bytes."""
    return [header for header in headers if header[0].lower() not in _UNTRUE_AFTER_FILTERING]
