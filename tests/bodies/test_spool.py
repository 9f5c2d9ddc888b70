import errno
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from comporta.bodies import BodyRefused, Spool
from comporta.bodies.spool import MAX_IN_MEMORY
from tests.bodies.building import outcome


def test_a_body_moves_to_a_file_with_no_name(tmp_path):
    body = Spool(str(tmp_path)).open("acme", None)
    body.write(b"a" * MAX_IN_MEMORY)
    assert body.in_memory
    body.file.seek(0)
    body.write(b"b")
    body.file.seek(0)
    assert (body.in_memory, body.size) == (False, MAX_IN_MEMORY + 1)
    assert body.file.read() == b"a" * MAX_IN_MEMORY + b"b"
    assert list(tmp_path.iterdir()) == []
    body.close()


def test_one_account_cannot_take_all_the_space():
    spool = Spool(None, total=150, per_account=100)
    first = spool.open("acme", 100)
    first.write(bytes(100))
    assert outcome(spool.open("acme", None).write, b"a") == "spool_share_taken"
    spool.open("beta", None).write(bytes(50))
    with pytest.raises(BodyRefused) as refused:
        spool.open("gama", 1)
    assert (refused.value.cause, refused.value.status) == ("spool_full", 503)
    first.close()
    first.close()
    assert spool.used == 50


def test_a_body_that_could_never_fit_is_too_large():
    assert outcome(Spool(None, 150, 100).open, "acme", 101) == "body_too_large"


def test_a_closed_body_takes_no_more_space():
    spool = Spool()
    body = spool.open("acme", None)
    body.close()
    with pytest.raises(ValueError, match="closed"):
        body.write(b"late")
    assert spool.used == 0


def test_a_full_disk_is_a_refusal(monkeypatch):
    class FullDisk(io.BytesIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDisk())
    spool = Spool()
    body = spool.open("acme", None)
    assert outcome(body.write, bytes(MAX_IN_MEMORY + 1)) == "spool_unwritable"
    body.close()
    assert spool.used == 0


def test_a_share_is_exact_across_threads():
    spool = Spool(None, total=8000, per_account=2000)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: outcome(spool.open("acme", None).write, bytes(400)), range(100)))
    assert (results.count("spool_share_taken"), spool.used) == (95, 2000)


def test_space_follows_the_bytes_received_and_not_those_declared():
    spool = Spool()
    for account in "abcd":
        spool.open(account, 2_000_000_000).write(b"x")
    spool.open("another", 2_000_000_000).write(b"x")
    assert spool.used == 5


@pytest.mark.parametrize(
    ("start", "chunk", "pause", "cut_off_at"),
    [
        (0, 1, 10, 70),
        (0, 250, 1, 121),
        (0, 500, 1, None),
        (0, 65536, 130, None),  # a server that hands over whole blocks of a slow upload
        (0, 50_000, 59, None),
        (1_000_000, 1, 10, 70),
        (28_800_000, 1000, 1, 120),
    ],
)
def test_a_trickle_is_cut_off_and_a_slow_link_is_not(start, chunk, pause, cut_off_at):
    now = 0
    body = Spool(now=lambda: now).open("acme", 2_000_000_000)
    body.write(bytes(start))
    refusal = None
    while now < 1000 and not refusal:
        now += pause
        refusal = outcome(body.write, bytes(chunk))
    body.close()
    assert (refusal and (refusal, now)) == (cut_off_at and ("caller_too_slow", cut_off_at))


def test_a_stalled_body_gives_way_when_space_is_short_and_a_whole_one_does_not():
    now = 0
    spool = Spool(None, total=900_000, per_account=400_000, now=lambda: now)
    stalled, whole = spool.open("acme", None), spool.open("beta", None)
    stalled.write(bytes(300_000))
    whole.write(bytes(300_000))
    whole.file.seek(0)
    now = 60
    assert outcome(spool.open, "gama", 400_000) == "spool_full"
    now = 61
    spool.open("gama", 400_000)
    assert outcome(stalled.write, bytes(65536)) == "caller_too_slow"
    stalled.close()
    assert (spool.used, len(whole.file.read())) == (300_000, 300_000)
    whole.close()
