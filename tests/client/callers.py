"""One blocking interface over every transport and adapter, so that each test runs on all of them."""

import asyncio
import importlib
import ssl

import requests

from comporta.client.requests import PacedAdapter

KINDS = ["httpx", "httpx-async", "httpx2", "httpx2-async", "requests"]
# Loading the system's certificates for every test would take most of the suite's time.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class RequestsCaller:
    failure = requests.RequestException

    def __init__(self, **options):
        self.client = requests.Session()
        self.client.trust_env = False
        for scheme in ("http://", "https://"):
            self.client.mount(scheme, PacedAdapter(**options))

    def request(self, method, url, content=None, **arguments):
        return self.client.request(method, url, data=content, **arguments)

    def close(self):
        self.client.close()


class HttpxCaller:
    def __init__(self, name, **options):
        library, paced = importlib.import_module(name), importlib.import_module(f"comporta.client.{name}")
        self.failure = library.TransportError
        self.client = self.open(library, paced, options)

    def open(self, library, paced, options):
        options = {"transport": library.HTTPTransport(verify=NO_CERTIFICATES), **options}
        transport = paced.PacedTransport(**options)
        return library.Client(transport=transport, follow_redirects=True)

    def request(self, method, url, **arguments):
        return self.client.request(method, url, **arguments)

    def close(self):
        self.client.close()


class AsyncHttpxCaller(HttpxCaller):
    def open(self, library, paced, options):
        self.runner = asyncio.Runner()
        options = {"transport": library.AsyncHTTPTransport(verify=NO_CERTIFICATES), **options}
        transport = paced.AsyncPacedTransport(**options)
        return library.AsyncClient(transport=transport, follow_redirects=True)

    def request(self, method, url, **arguments):
        return self.runner.run(self.client.request(method, url, **arguments))

    def close(self):
        with self.runner:
            self.runner.run(self.client.aclose())


def open_caller(kind, **options):
    if kind == "requests":
        return RequestsCaller(**options)
    name, _, is_async = kind.partition("-")
    return (AsyncHttpxCaller if is_async else HttpxCaller)(name, **options)
