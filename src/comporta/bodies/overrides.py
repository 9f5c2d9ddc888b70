"""The `_method` field, by which Rails, Laravel, Spring and Express let a POST stand for another method."""

import re

from comporta.bodies.errors import BodyRefused
from comporta.bodies.media import FORM, media_type
from comporta.bodies.span import Span
from comporta.bodies.values import ENCODED_NAME, field_values

_FIELD = "_method"
_IN_JSON = [
    re.compile(rb'"_method"'),
    re.compile(rb"\\u00(?:5f|6[458df]|74)"),  # one of its letters, escaped
]
_IN_PARTS = [re.compile(rb"method(?<=[_.]method)(?<![a-z0-9].method)"), ENCODED_NAME]


def limit_method(body: Span, content_type: str, refused: frozenset[str]) -> None:
    """A body that never spells the field is not parsed, so nothing else about it can get it refused."""
    kind = media_type(content_type)
    if kind not in (FORM, "") and not body.spells(_IN_PARTS if kind.startswith("multipart/") else _IN_JSON):
        return
    try:
        named = field_values(body.file, content_type, (_FIELD,), max_json=body.size).get(_FIELD)
    except BodyRefused as refusal:
        if refusal.cause == "json_malformed" and not body.spells(_IN_JSON):
            return
        raise
    if (method := str(named).strip().upper()) in refused:
        raise BodyRefused("method_in_body", method=method)
