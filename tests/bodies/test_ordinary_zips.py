"""ZIPs as Windows, old archivers and careless servers leave them."""

import random
import struct
import tracemalloc
import zipfile
import zlib

import inflate64
import pytest

from tests.bodies.building import documents, join_zip, patched, split_zip, zip_of, zip_verdict


def deflated64(content):
    deflater = inflate64.Deflater()
    return deflater.deflate(content) + deflater.flush()


def deflate64_zip(content, packed=None):
    stored = zip_of({"a": deflated64(content) if packed is None else packed}, zipfile.ZIP_STORED)
    entry, [record] = split_zip(stored)
    for at, layout, value in [(8, "<H", 9), (14, "<I", zlib.crc32(content)), (22, "<I", len(content))]:
        entry, record = patched(entry, at, layout, value), patched(record, at + 2, layout, value)
    return join_zip(entry, [record])


def longest_matches(count):
    """A block of fixed codes: a zero, then `count` copies of the 65,538 bytes that only Deflate64 can say."""
    bits = "110" + "00110000" + ("11000101" + "1" * 16 + "00000") * count + "0000000"
    return int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")


def test_deflate64_is_checked_like_any_other():
    content = random.Random(1).randbytes(50_000) * 3  # repeats beyond Deflate's window
    assert zip_verdict(deflate64_zip(content), max_expanded=150_000) == (1, 150_000)
    assert zip_verdict(deflate64_zip(content), max_expanded=149_999) == "zip_expands_too_far"
    assert zip_verdict(deflate64_zip(zip_of(documents(3))), max_files=3) == "zip_too_many_files"
    assert zip_verdict(deflate64_zip(bytes(1 + 50 * 65538), longest_matches(50))) == (1, 1 + 50 * 65538)


@pytest.mark.parametrize("size", range(110, 140))
def test_a_deflate64_stream_must_end_where_its_entry_does(size):
    content = random.Random(size).randbytes(size)
    packed = deflated64(content)
    assert zip_verdict(deflate64_zip(content, packed)) == (1, size)
    assert zip_verdict(deflate64_zip(content, packed + b"\0")) == "zip_inconsistent"
    assert zip_verdict(deflate64_zip(content, packed[:-1])) == "zip_damaged"
    assert zip_verdict(deflate64_zip(content, b"\xff" + packed)) == "zip_damaged"


def test_deflate64_takes_bounded_memory_and_keeps_none():
    bomb = deflate64_zip(b"", longest_matches(20_000))
    plain = deflate64_zip(random.Random(1).randbytes(1_000_000))
    zip_verdict(plain)
    tracemalloc.start()
    verdicts = zip_verdict(bomb, max_expanded=100_000_000), zip_verdict(plain)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert verdicts == ("zip_expands_too_far", (1, 1_000_000))
    assert kept < 100_000
    assert peak < 20_000_000


@pytest.mark.parametrize(
    "trailer", [b"\r\n--boundary--\r\n", b"<!DOCTYPE html>" + b"<p>" * 9000, b"\x1a"], ids=len
)
def test_text_after_the_end_record_passes(trailer):
    archive = zip_of(documents(2), comment=b"lote") + trailer
    assert zip_verdict(archive) == (2, 8)
    assert zip_verdict(zip_of({"inner.zip": archive}), max_files=2) == "zip_too_many_files"


def test_text_that_completes_an_earlier_end_record_is_refused():
    def with_comment_size(size):
        return struct.pack("<4s16xH", b"PK\5\6", size) + zip_of(documents(1)) + b"text"

    reaches_the_end = len(with_comment_size(0)) - 22
    assert zip_verdict(with_comment_size(reaches_the_end - 1)) == (1, 4)
    assert zip_verdict(with_comment_size(reaches_the_end)) == "zip_inconsistent"


def test_a_local_name_may_have_other_slashes_and_another_code_page():
    archive = zip_of({"lote/": b"", "lote/acao.xml": b"<a/>"}, zipfile.ZIP_STORED)
    assert zip_verdict(archive.replace(b"lote/", b"lote\\", 2)) == (1, 4)
    assert zip_verdict(
        archive.replace(b"acao", "ação".encode("cp1252"), 1).replace(b"acao", "ação".encode("cp850"))
    ) == (1, 4)


def test_a_macos_companion_behind_a_backslash_is_not_a_file():
    assert zip_verdict(zip_of({"a.xml": b"<a/>", "__MACOSX\\._a.xml": b"x"})) == (1, 5)


@pytest.mark.parametrize(("streamed", "flags_in_directory"), [(True, 0), (False, 8)])
def test_the_directory_may_be_wrong_about_data_descriptors(streamed, flags_in_directory):
    entries, records = split_zip(zip_of(documents(2), streamed=streamed))
    records = [patched(record, 8, "<H", flags_in_directory) for record in records]
    assert zip_verdict(join_zip(entries, records)) == (2, 8)
