import time

from tests.client.scripted_server import answer


def test_a_connection_is_not_used_again_when_its_server_may_be_closing_it(server, kind, connect, monkeypatch):
    caller = connect() if kind == "requests" else connect(transport=None)
    ports, monotonic = [], time.monotonic

    def noting_the_port(handler):
        ports.append(handler.client_address[1])
        answer()(handler)

    server.plays(noting_the_port)
    for _ in range(2):
        caller.request("POST", server.url)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 2)  # gunicorn's keep-alive
    caller.request("POST", server.url)
    assert ports[0] == ports[1] != ports[2]
