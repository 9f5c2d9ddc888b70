"""Paced transports for httpx."""

import httpx

from comporta.client.httpx_family import AsyncTransport, ReadAhead, SyncTransport

__all__ = ["AsyncPacedTransport", "PacedTransport"]


class _ReadAhead(ReadAhead, httpx.SyncByteStream, httpx.AsyncByteStream):
    """httpx accepts only streams that derive from its own classes."""


class PacedTransport(SyncTransport, httpx.BaseTransport):
    """Paces and retries the requests of an `httpx.Client`, across threads.

    `transport` does the sending; pass an `httpx.HTTPTransport` to set TLS, proxies or HTTP/2.
    """

    _library = httpx
    _read_ahead = _ReadAhead


class AsyncPacedTransport(AsyncTransport, httpx.AsyncBaseTransport):
    """Paces and retries the requests of an `httpx.AsyncClient`, across asyncio tasks.

    `transport` does the sending; pass an `httpx.AsyncHTTPTransport` to set TLS, proxies or HTTP/2.
    """

    _library = httpx
    _read_ahead = _ReadAhead
