"""A client that paces itself from an API's limit headers and retries safely.

Mount it from the module of your HTTP library: `comporta.client.httpx`, `comporta.client.httpx2` or
`comporta.client.requests`.
"""

from comporta.client.errors import BodyNotRepeatable, QuotaExhausted, read_error
from comporta.client.options import Wait
from comporta.dialects.reading_errors import ApiError

__all__ = ["ApiError", "BodyNotRepeatable", "QuotaExhausted", "Wait", "read_error"]
