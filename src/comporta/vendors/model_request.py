"""Reads what a request to a model asks for, before the application gets it."""

from collections.abc import Mapping
from typing import BinaryIO

from msgspec import Struct

from comporta.bodies.body_refused import BodyRefused
from comporta.bodies.byte_range import ByteRange
from comporta.bodies.fields.scalars import OBJECT_START, SNIFFED_BYTES
from comporta.bodies.json_edits import JsonEdit, turning_on
from comporta.bodies.media import is_multipart
from comporta.vendors.input_size import InputSize
from comporta.vendors.vendor import Vendor

_TRUE = ("true", "1", "1.0", "yes", "on", "t", "y")  # Servers built on pydantic take these for true.
_MAX_CHOICES = 10**6


class ModelRequest(Struct, frozen=True, gc=False):
    input_tokens: int = 0  # an estimate
    choices: int = 1
    streams: bool = False
    asking_for_usage: JsonEdit | None = None  # the change to its body that makes its stream report usage


def is_upload(body: ByteRange, content_type: str) -> bool:
    """Whether the body is a bare file, such as an audio clip, rather than JSON or a multipart form."""
    if content_type == "application/json" or is_multipart(content_type):
        return False
    return not OBJECT_START.match(body.read(0, SNIFFED_BYTES))


def read_model_request(
    vendor: Vendor,
    source: BinaryIO | ByteRange,
    content_type: str,
    path: str,
    fields: Mapping[str, object],
    may_ask: bool,
) -> ModelRequest:
    """Reads the request's body from `source`, which is left rewound.

    `fields` has the request's values for `vendor.fields`. `may_ask` says whether the policy lets Comporta
    edit the body to ask for usage in a stream.
    """
    # A background request's answer is fetched later, so its cost would never be seen.
    background = vendor.background_field
    if background and background in fields and str(fields[background]).strip().lower() in _TRUE:
        raise BodyRefused("background_request", field=background)

    body = ByteRange.of(source)
    size = InputSize(vendor.input)
    option = vendor.usage_option
    if is_upload(body, content_type):
        size.add_file()
    elif content_type != "application/json" and is_multipart(content_type):
        size.read_multipart(body, content_type)
    else:
        size.read_json(body, noted=option.member if option else "")

    stream = fields.get("stream")
    # Some vendors' streams report usage only if an option asks for it, so the edit turns that option on.
    edit = None
    if option and may_ask and stream is True and option.applies(path, size.members):
        caller_has_asked = fields.get(f"{option.member}.{option.name}") is True
        if not caller_has_asked:
            edit = turning_on(body, option.member, option.name, has_member=option.member in size.members)
    body.file.seek(0)

    # Several fields may ask for more than one answer, as `n` and `best_of` do. The largest counts.
    choices = 1
    for name in vendor.choice_fields:
        if name in fields:
            choices = max(choices, _count_in(fields[name]))
    streams = stream is not None and str(stream).lower() in _TRUE
    return ModelRequest(size.tokens, choices, streams, edit)


def _count_in(value: object) -> int:
    """Reads a number of choices, which a form gives as text.

    A value that is no number counts as 1, since the application will reject it.
    """
    try:
        return int(max(1, min(float(str(value)), _MAX_CHOICES)))
    except ValueError:
        return 1
