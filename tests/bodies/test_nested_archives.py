import bz2
import gzip
import lzma
import random
import zipfile

import pytest

from comporta.bodies import BodyRules, Spool, ZipRule
from tests.bodies.building import METHODS, documents, split_zip, tar_of, verdict, zip_of, zip_verdict

BOMB = bytes(1_000_000)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("prefix", [b"", b"<xml>"])
def test_an_inner_zip_counts_whatever_its_name(method, prefix):
    inner = prefix + zip_of(documents(3), streamed=True)
    archive = zip_of({"nota.xml": inner}, method, streamed=True)
    assert zip_verdict(archive, max_files=4) == (4, len(inner) + 12)
    assert zip_verdict(archive, max_files=3) == "zip_too_many_files"


@pytest.mark.parametrize("name", ["nota.xml", "__MACOSX/._a", "folder/"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda content: zip_of({"a": content}),
        gzip.compress,
        bz2.compress,
        lambda content: lzma.compress(content, preset=0),
        lambda content: gzip.compress(b"") + bytes(9) + gzip.compress(content),
        lambda content: tar_of({"a": gzip.compress(content)}),
    ],
)
def test_an_inner_bomb_counts(name, wrap):
    archive = zip_of({name: wrap(BOMB)}, zipfile.ZIP_STORED)
    assert zip_verdict(archive, max_ratio=10) == "zip_ratio_too_high"
    assert zip_verdict(archive, max_expanded=len(BOMB)) == "zip_expands_too_far"
    assert zip_verdict(archive).expanded > len(BOMB)


def test_the_files_of_a_compressed_tar_count():
    inner = tar_of({**documents(3), "ação" * 40: b"", "z.zip": zip_of(documents(2))})
    assert zip_verdict(zip_of({"a": gzip.compress(inner)})).files == 8


def test_a_tar_that_is_also_a_zip_cannot_hide_the_zip():
    entries, _ = split_zip(hidden := zip_of({"a": BOMB}))
    # The ZIP's entries lie in one member and its end record in the next.
    first = b"x" + hidden[:-22].ljust(2047, b"\0")
    directory_size = len(first) - 1 - len(entries) + 512
    end = hidden[-22:-10] + directory_size.to_bytes(4, "little") + hidden[-6:]
    assert zip_verdict(zip_of({"a": tar_of({"1": first, "2": end})})) == "zip_damaged"


def test_nesting_is_bounded():
    archive = zip_of(documents(1))
    for _ in range(4):
        archive = zip_of({"inner": archive})
    assert zip_verdict(archive).files == 5
    assert zip_verdict(zip_of({"inner": archive})) == "zip_too_deep"


def test_endless_empty_gzip_streams_are_bounded():
    assert zip_verdict(zip_of({"a": gzip.compress(b"") * 2000}), max_files=1) == "zip_too_many_extras"


@pytest.mark.parametrize("inner", [split_zip(zip_of({"a": BOMB}))[0], gzip.compress(BOMB)[:-20]])
def test_an_inner_archive_without_its_end_is_refused(inner):
    assert zip_verdict(zip_of({"a": inner})) == "zip_damaged"


def test_an_inner_archive_takes_spool_space_and_gives_it_back(tmp_path):
    inner = zip_of({"a": random.Random(1).randbytes(400_000)})
    archive, rules = zip_of({"inner": inner}), BodyRules(zip=ZipRule())
    spool = Spool(str(tmp_path), 500_000, 500_000)
    assert verdict(archive, rules, scratch=lambda: spool.open("acme", None)) is None
    assert spool.used == 0
    spool.open("other", 200_000).write(bytes(200_000))
    assert verdict(archive, rules, scratch=lambda: spool.open("acme", None)) == "spool_full"
    assert spool.used == 200_000
