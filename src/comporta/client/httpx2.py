"""Paced transports for httpx2."""

import httpx2

from comporta.client.httpx_family import AsyncTransport, ReadAhead, SyncTransport

__all__ = ["AsyncPacedTransport", "PacedTransport"]


class _ReadAhead(ReadAhead, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """httpx2 accepts only streams that derive from its own classes."""


class PacedTransport(SyncTransport, httpx2.BaseTransport):
    """Paces and retries the requests of an `httpx2.Client`, across threads.

    `transport` does the sending; pass an `httpx2.HTTPTransport` to set TLS, proxies or HTTP/2.
    """

    _library = httpx2
    _read_ahead = _ReadAhead


class AsyncPacedTransport(AsyncTransport, httpx2.AsyncBaseTransport):
    """Paces and retries the requests of an `httpx2.AsyncClient`, across asyncio tasks.

    `transport` does the sending; pass an `httpx2.AsyncHTTPTransport` to set TLS, proxies or HTTP/2.
    """

    _library = httpx2
    _read_ahead = _ReadAhead
