"""Reading Content-Type and Content-Disposition values."""

import re

FORM = "application/x-www-form-urlencoded"

_TYPE_END = re.compile(r"[;,\s]")
_PARAMETER = re.compile(r';\s*+([^\s;="]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^;"]*+))\s*+(?=;|$)')


def media_type(header: str) -> str:
    return _TYPE_END.split(header.strip(), maxsplit=1)[0].lower()


def is_multipart(content_type: str) -> bool:
    return media_type(content_type).startswith("multipart/")


def is_json(content_type: str) -> bool:
    return media_type(content_type).endswith(("/json", "+json"))


def parameters(header: str) -> dict[str, str]:
    return {name.lower(): quoted or bare.strip() for name, quoted, bare in _PARAMETER.findall(header)}


def sole_parameter(header: str, name: str) -> str | None:
    """The parameter's value, unless it is missing or parsers could disagree about it.

    They differ on which of two to take, on `name*=`, on backslashes and on `;` inside quotes.
    """
    value = parameters(header).get(name)
    if value is None or "\\" in value or ";" in value:
        return None
    return value if len(re.findall(rf";\s*{name}\s*[*=]", header, re.IGNORECASE)) == 1 else None


def delimiter(content_type: str) -> bytes | None:
    """What separates the parts of a multipart body: two hyphens and the boundary."""
    boundary = sole_parameter(content_type, "boundary") if is_multipart(content_type) else None
    return b"--" + boundary.encode() if boundary and boundary.isascii() else None
