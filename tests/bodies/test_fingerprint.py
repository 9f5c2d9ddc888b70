import pytest

from comporta.bodies import Fingerprint
from tests.bodies.building import multipart, part


def fingerprint(body, boundary=None, step=1 << 20, request=("POST", "/a", b"q")):
    result = Fingerprint(*request, f"multipart/form-data; boundary={boundary}" if boundary else "")
    for at in range(0, len(body), step):
        result.update(body[at : at + step])
    return result


def test_a_new_boundary_and_any_cut_into_chunks_give_the_same_digest():
    parts = part("a", b"\r\n--short!\r\n--shor"), part("b", b"", "b.txt")
    digests = {
        fingerprint(multipart(*parts, boundary=boundary), boundary, step).digest()
        for boundary in ("short", "a-much-longer-boundary")
        for step in range(1, 60)
    }
    assert len(digests) == 1


def test_every_changed_or_missing_byte_changes_the_digest():
    body = multipart(part("a", b"12"), part("b", b"34"), boundary="edge")
    bodies = {body[:at] + other + body[at + 1 :] for at in range(len(body)) for other in (b"", b"~")} | {body}
    assert len({fingerprint(each, "edge").digest() for each in bodies}) == len(bodies)


def test_moving_a_delimiter_changes_the_digest():
    first, second = b"--e\r\na\r\nb\r\n--e\r\nc\r\n--e--", b"--e\r\na\r\n--e\r\nb\r\nc\r\n--e--"
    assert fingerprint(first, "e").digest() != fingerprint(second, "e").digest()


@pytest.mark.parametrize("other", [("PATCH", "/a", b"q"), ("POST", "/aq", b""), ("POST", "/a", b"r")])
def test_the_head_covers_the_method_path_and_query(other):
    assert fingerprint(b"1").head == fingerprint(b"2").head != fingerprint(b"1", request=other).head
    assert (
        fingerprint(b"2").digest() != fingerprint(b"1").digest() != fingerprint(b"1", request=other).digest()
    )
