import re

from tests.support.edges import read_until


def test_what_is_not_http_is_counted_for_its_origin_and_gets_a_request_id(make_api):
    api = make_api()
    with api.connect() as connection:
        connection.sendall(b"not http\r\n\r\n")
        request_id = re.search(rb"x-request-id: (\w+)", read_until(connection, b"}"))[1].decode()
    assert [(each.origin, each.cause) for each in api.gate.why(request_id).refusals] == [
        ("127.0.0.1", "malformed_request")
    ]
