"""The members of a tar file, which matter because a ZIP may hold one."""

import re
import tarfile
from collections.abc import Iterator

from comporta.bodies.byte_range import ByteRange
from comporta.bodies.errors import BodyRefused

BLOCK = tarfile.BLOCKSIZE
_CHECKSUM = re.compile(rb"[ 0-7]{6}[ 0-7\x00][ \x00]")
_PAX = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_DESCRIBES_NEXT = (*_PAX, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_NO_DATA = (
    tarfile.DIRTYPE,
    tarfile.LNKTYPE,
    tarfile.SYMTYPE,
    tarfile.CHRTYPE,
    tarfile.BLKTYPE,
    tarfile.FIFOTYPE,
)
_OTHER_SIZE = re.compile(rb" size=| GNU\.sparse\.")


def looks_like_tar(head: bytes) -> bool:
    return bool(_CHECKSUM.match(head, 148)) and _header(head[:BLOCK]) is not None


def tar_members(archive: ByteRange) -> Iterator[tuple[bytes | None, ByteRange]]:
    """Each header's name and data. The name is None for a folder or for metadata.

    `TarFile` would keep every member in memory and read metadata of any size.
    """
    at = 0
    while (block := archive.read(at, BLOCK)).strip(b"\x00"):
        header = _header(block)
        if header is None or header.size < 0:
            raise BodyRefused("zip_damaged")
        size = 0 if header.type in _NO_DATA else header.size
        data = archive.cut(at + BLOCK, at + BLOCK + size)
        if header.issparse() or (header.type in _PAX and data.contains(_OTHER_SIZE, 16)):
            raise BodyRefused("zip_nested_unreadable")  # its real size is not the header's
        is_file = not header.isdir() and header.type not in _DESCRIBES_NEXT
        yield header.name.encode("latin-1") if is_file else None, data
        at += BLOCK + size + -size % BLOCK
    if any(chunk.strip(b"\x00") for chunk in archive.cut(at, archive.size).chunks()):
        raise BodyRefused("zip_inconsistent")


def _header(block: bytes) -> tarfile.TarInfo | None:
    try:
        return tarfile.TarInfo.frombuf(block, "latin-1", "strict")
    except tarfile.HeaderError:
        return None
