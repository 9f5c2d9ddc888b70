import io
import random
import struct
import subprocess
import tracemalloc
import zipfile

import pytest

from comporta.bodies import BodyRefused, check_zip
from tests.bodies.building import METHODS, documents, join_zip, patched, split_zip, zip_of, zip_verdict

MEGABYTE = bytes(1_000_000)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("zip64", [False, True])
def test_exactly_each_cap_passes_and_one_more_does_not(method, streamed, zip64):
    entries = {"notas/": b"", "notas/ação.xml": bytes(600_000), "vazio": b""}
    archive = zip_of(entries, method, streamed=streamed, zip64=zip64, comment=b"lote 7")
    assert zip_verdict(archive, max_files=2, max_expanded=600_000) == (2, 600_000)
    assert zip_verdict(archive, max_files=1) == "zip_too_many_files"
    assert zip_verdict(archive, max_expanded=599_999) == "zip_expands_too_far"


@pytest.mark.parametrize(("ratio", "size"), [(10, 10_000), (2.3, 2300)])
def test_exactly_the_ratio_passes_and_one_more_byte_does_not(ratio, size):
    def zip_of_1000_bytes(content):
        return zip_of({"a": content}, comment=b"x" * (1000 - len(zip_of({"a": content}))))

    assert zip_verdict(zip_of_1000_bytes(bytes(size)), max_ratio=ratio) == (1, size)
    assert zip_verdict(zip_of_1000_bytes(bytes(size + 1)), max_ratio=ratio) == "zip_ratio_too_high"


@pytest.mark.parametrize(
    "command",
    [
        "zip -qr out.zip lote",
        "zip -qr -0 out.zip lote",
        "zip -qr -fz out.zip lote",
        "zip -qr -fd out.zip lote",
        "zip -qr -Z bzip2 out.zip lote",
        "zip -qr - lote | cat > out.zip",
        "zip -qr -0 - lote | cat > out.zip",
        "7z a -tzip out.zip lote",
        "7z a -tzip -mx=9 -mcu out.zip lote",
        "7z a -tzip -mm=Deflate64 out.zip lote",
        "7z a -tzip -mm=XZ out.zip lote",
        "7z a -tzip -mm=BZip2 out.zip lote",
        "7z a -tzip -mm=LZMA out.zip lote",
        "7z a -tzip -mm=LZMA:eos=off out.zip lote",
    ],
)
def test_zips_from_real_tools_pass(command, tmp_path):
    assert zip_verdict(made_by(command, tmp_path)) == (3, 350_004)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cat lote/março/ação.xml | zip -q | cat > out.zip", (1, 350_000)),
        ("cat lote/março/ação.xml | zip -q out.zip -", (1, 350_000)),
        ("zip -qr -P senha out.zip lote", "zip_encrypted"),
        ("7z a -tzip -psenha -mem=AES256 out.zip lote", "zip_encrypted"),
        ("7z a -tzip -mm=PPMd out.zip lote", "zip_method_unknown"),
        ("7z a -t7z out.zip lote", "not_a_zip"),
        ("7z a -t7z inner.xml lote && zip -q out.zip inner.xml", "zip_nested_unreadable"),
    ],
)
def test_other_output_of_real_tools(command, expected, tmp_path):
    assert zip_verdict(made_by(command, tmp_path)) == expected


@pytest.mark.parametrize(
    ("from_end", "expected"), [(10, "zip_inconsistent"), (34, "zip_damaged"), (66, "zip_inconsistent")]
)
def test_the_zip64_end_records_must_agree(from_end, expected, tmp_path):
    archive = made_by("zip -qr -fz out.zip lote", tmp_path).read_bytes()
    assert zip_verdict(patched(archive, len(archive) - from_end, "<I", 1)) == expected


def made_by(command, directory):
    (directory / "lote/março").mkdir(parents=True)
    (directory / "lote/março/ação.xml").write_bytes(b"<nota/>" * 50_000)
    (directory / "lote/a.xml").write_bytes(b"<a/>")
    (directory / "lote/vazio.xml").touch()
    subprocess.run(command, shell=True, cwd=directory, check=True, capture_output=True)
    return directory / "out.zip"


def test_macos_companions_are_not_files_but_their_bytes_count():
    entries = {"a/": b"", "a/1.xml": b"<a/>", "a/.DS_Store": bytes(6), "__MACOSX/a/._1.xml": bytes(90)}
    assert zip_verdict(zip_of(entries, streamed=True), max_files=1) == (1, 100)
    assert zip_verdict(zip_of({"__MACOSX/._a": MEGABYTE}), max_ratio=10) == "zip_ratio_too_high"


@pytest.mark.parametrize("name", ["__MACOSX/{}.xml", "._folder/{}.xml", "{}/"])
def test_a_file_counts_wherever_it_is_put(name):
    archive = zip_of({name.format(number): b"<a/>" for number in range(3)})
    assert zip_verdict(archive, max_files=2) == "zip_too_many_files"


@pytest.mark.parametrize("name", ["{}/", "{}\\", "__MACOSX/._{}"])
def test_folders_and_companions_have_a_bound_of_their_own(name):
    def extras(count):
        return zip_of({name.format(number): b"" for number in range(count)}, zipfile.ZIP_STORED)

    assert zip_verdict(extras(1004), max_files=1) == (0, 0)
    assert zip_verdict(extras(1005), max_files=1) == "zip_too_many_extras"


def declaring(size, archive):
    entries, [record] = split_zip(archive)
    return join_zip(patched(entries, 22, "<I", size), [patched(record, 24, "<I", size)])


@pytest.mark.parametrize("method", METHODS[1:])
def test_declared_sizes_are_not_believed(method):
    archive = zip_of({"a": MEGABYTE}, method)
    assert zip_verdict(declaring(100, archive), max_ratio=10) == "zip_ratio_too_high"
    assert zip_verdict(declaring(100, archive)) == "zip_damaged"
    assert zip_verdict(declaring(3_000_000_000, archive)) == "zip_damaged"


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_bomb_is_never_whole_in_memory(method):
    archive = zip_of({"a": MEGABYTE * 24}, method)
    tracemalloc.start()
    try:
        assert zip_verdict(archive, max_expanded=23_000_000) == "zip_expands_too_far"
        assert tracemalloc.get_traced_memory()[1] < 12_000_000  # LZMA's dictionary is 8 MiB
    finally:
        tracemalloc.stop()


def test_entries_that_share_their_data_are_refused():
    entries, records = split_zip(zip_of(documents(1)))
    assert zip_verdict(join_zip(entries, records * 2)) == "zip_inconsistent"


def test_an_entry_inside_another_is_refused():
    inner, [inner_record] = split_zip(zip_of({"b": b"text"}))
    entries, records = split_zip(zip_of({"a": b"x" + inner}, zipfile.ZIP_STORED))
    assert (
        zip_verdict(join_zip(entries, [*records, patched(inner_record, 42, "<I", 32)])) == "zip_inconsistent"
    )


@pytest.mark.parametrize("left_out", range(3))
@pytest.mark.parametrize("streamed", [False, True])
def test_an_entry_that_the_directory_leaves_out_is_refused(left_out, streamed):
    entries, records = split_zip(zip_of(documents(3), streamed=streamed))
    del records[left_out]
    assert zip_verdict(join_zip(entries, records)) == "zip_inconsistent"


def test_an_entry_after_the_end_of_a_deflate_stream_is_refused():
    entries, records = split_zip(zip_of({"a": b"text", "b": MEGABYTE}))
    both = len(entries) - 31
    archive = join_zip(patched(entries, 18, "<I", both), [patched(records[0], 20, "<I", both)])
    assert zip_verdict(archive) == "zip_inconsistent"


def test_an_entry_after_a_false_descriptor_is_refused():
    hidden, _ = split_zip(zip_of({"b": MEGABYTE}))
    archive = zip_of({"a": b"PK\7\x08" + bytes(12) + hidden}, zipfile.ZIP_STORED, streamed=True)
    assert zip_verdict(archive) == "zip_inconsistent"


@pytest.mark.parametrize(("at", "value"), [(6, 8), (8, 8), (18, 1), (22, 1), (30, ord("z"))])
def test_a_local_header_must_agree_with_the_directory(at, value):
    assert (
        zip_verdict(patched(zip_of(documents(1), zipfile.ZIP_STORED), at, "B", value)) == "zip_inconsistent"
    )


def test_the_directory_may_be_in_any_order():
    entries, records = split_zip(zip_of(documents(5)))
    assert zip_verdict(join_zip(entries, records[::-1])) == (5, 20)


def test_a_prefix_and_padding_pass_but_a_second_zip_does_not():
    archive, bomb = zip_of(documents(1)), zip_of({"a": MEGABYTE})
    assert zip_verdict(b"#!/bin/sh\n" + archive + bytes(500)) == (1, 4)
    assert zip_verdict(bomb + archive) == "zip_inconsistent"
    assert zip_verdict(archive + split_zip(bomb)[0]) == "zip_inconsistent"


def test_a_huge_directory_is_refused_after_reading_only_its_start():
    class Counted(io.BytesIO):
        read_so_far = 0

        def read(self, size):
            self.read_so_far += size
            return super().read(size)

    entries, [record] = split_zip(zip_of(documents(1)))
    end = struct.pack("<4s4xHHIIH", b"PK\5\6", 1, 1, len(record) * 2_000_000, len(entries), 0)
    file = Counted(b"".join((entries, record * 2_000_000, end)))
    assert zip_verdict(file, max_files=100) == "zip_too_many_files"
    assert file.read_so_far < 200_000


def test_a_zip_cut_anywhere_is_unreadable():
    archive = zip_of(documents(2), comment=b"note")
    assert {zip_verdict(archive[:length]) for length in range(len(archive))} == {"not_a_zip", "zip_damaged"}


def test_a_changed_byte_fails_the_checksum():
    archive = zip_of({"a": b"text"}, zipfile.ZIP_STORED).replace(b"text", b"test")
    with pytest.raises(BodyRefused, match="damaged") as refused:
        check_zip(archive)
    assert (refused.value.status, refused.value.code) == (422, "file_corrupted")


def test_an_empty_zip_passes_and_a_file_is_left_rewound():
    file = io.BytesIO(zip_of({}))
    assert check_zip(file) == (0, 0)
    assert file.tell() == 0


def test_signatures_that_occur_by_chance_are_content():
    noise = random.Random(1).randbytes(500)
    content = noise + b"PK\1\2" + noise + b"PK\3\4" + noise + b"PK\5\6" + noise
    assert zip_verdict(zip_of({"a": content})) == (1, len(content))
