"""Bodies for the tests, and a short way to ask how one is judged."""

import io
import struct
import tarfile
import zipfile

from comporta.bodies import BodyRefused, check_zip, inspect

BOUNDARY = "a-test-boundary"
MULTIPART = f"multipart/form-data; boundary={BOUNDARY}"
FORM = "application/x-www-form-urlencoded"
JSON = "application/json"
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


class Pipe(io.BytesIO):
    """Makes `zipfile` write as a streaming writer does, with each entry's sizes after its data."""

    def seek(self, *_):
        raise OSError


def zip_of(entries, method=zipfile.ZIP_DEFLATED, *, streamed=False, zip64=False, comment=b""):
    file = Pipe() if streamed else io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.comment = comment
        for name, content in entries.items():
            header = zipfile.ZipInfo(name)  # has a fixed date, so the bytes are the same on every run
            header.compress_type = method
            with archive.open(header, "w", force_zip64=zip64) as entry:
                entry.write(content)
    return file.getvalue()


def tar_of(entries):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in entries.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def documents(count):
    return {f"{number}.xml": b"<a/>" for number in range(count)}


def split_zip(archive):
    """The entries, and the directory's records."""
    start = struct.unpack_from("<I", archive, len(archive) - 6)[0]
    return archive[:start], [b"PK\1\2" + record for record in archive[start:-22].split(b"PK\1\2")[1:]]


def join_zip(entries, records):
    directory, count = b"".join(records), len(records) & 0xFFFF
    return (
        entries
        + directory
        + struct.pack("<4s4xHHIIH", b"PK\5\6", count, count, len(directory), len(entries), 0)
    )


def patched(data, at, layout, value):
    data = bytearray(data)
    struct.pack_into(layout, data, at, value)
    return bytes(data)


def part(name, content, filename=None, headers=""):
    named = "" if filename is None else f'; filename="{filename}"'
    return f'Content-Disposition: form-data; name="{name}"{named}\r\n{headers}\r\n'.encode() + content


def multipart(*parts, boundary=BOUNDARY):
    line = b"--" + boundary.encode()
    return b"".join(line + b"\r\n" + each + b"\r\n" for each in parts) + line + b"--\r\n"


def outcome(check, *arguments, **options):
    """The check's result, or the cause of its refusal."""
    try:
        return check(*arguments, **options)
    except BodyRefused as refusal:
        assert str(refusal)  # the figures fill the message
        return refusal.cause


def verdict(body, rules, content_type=JSON, query=b"", **options):
    return outcome(inspect, io.BytesIO(body), rules, content_type, query, **options)


def zip_verdict(archive, **caps):
    return outcome(check_zip, archive, **caps)
