"""Requests on a bare socket, for tests that hang up or stop halfway."""

import socket


def request_head(line, secret, *headers):
    return "\r\n".join(
        [f"{line} HTTP/1.1", "host: api.test", f"x-api-key: {secret}", *headers, "", ""]
    ).encode()


def begin(client, line, *headers):
    """Begins a request to the server of an httpx client, with that client's API key."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    connection.sendall(request_head(line, client.headers["x-api-key"], *headers))
    return connection
