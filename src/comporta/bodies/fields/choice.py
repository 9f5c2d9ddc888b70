"""Gets the value that chooses a request's case, such as its model.

The case sets the price, so the application must read the same value as we do. Applications differ on
`{"Model": "small"}`: some run that model, and some find no model and run their default one. So the value
must be given in a way that all of them read alike, and any other way is refused.
"""

import re
from typing import Any, BinaryIO

from comporta.bodies.body_refused import BodyRefused
from comporta.bodies.byte_range import ByteRange
from comporta.bodies.fields.forms import FormField
from comporta.bodies.fields.scalars import OBJECT_START, SNIFFED_BYTES, ScalarReader, wanted_fields
from comporta.bodies.json_outline import FieldPath
from comporta.bodies.media import FORM, media_type, require_known_charset

_AMPERSAND = re.compile(b"&")


def choice_in_query(query: bytes, field: str) -> str | None:
    """The value of the query parameter `field`, or None if there is none. It may raise `BodyRefused`."""
    if not query:
        return None
    reader = _ChoiceReader(field)
    reader.read_urlencoded([query])
    # Only some frameworks end a parameter at a semicolon, so both readings must give the same value.
    if b";" in query and choice_in_query(query.replace(b";", b"&"), field) != reader.choice:
        raise reader.unclear()
    return reader.choice


def choice_in_body(
    source: BinaryIO | ByteRange, content_type: str, field: str, query: bytes, max_json: int
) -> str | None:
    """The value of the body's dotted `field`, or None if there is none. It may raise `BodyRefused`."""
    reader = _ChoiceReader(field)
    body = ByteRange.of(source)
    if body.size:
        reader.read_body(body, content_type, max_json)
    body.file.seek(0)
    # Some frameworks merge the query into the body's fields, and others ignore it.
    if choice_in_query(query, field) not in (None, reader.choice):
        raise reader.unclear()
    return reader.choice


class _ChoiceReader(ScalarReader):
    __slots__ = ("_field",)

    def __init__(self, field: str) -> None:
        super().__init__(wanted_fields((field,)))
        self._field = field

    @property
    def choice(self) -> str | None:
        for value in self.values.values():
            return str(value)
        return None

    def unclear(self) -> BodyRefused:
        return BodyRefused("unclear_case", field=self._field)

    def read_body(self, body: ByteRange, content_type: str, max_json: int) -> None:
        is_labelled_form = content_type != "application/json" and media_type(content_type) in (FORM, "")
        # `curl -d` labels JSON as a form, so we read it as JSON. An `&` in it could start a form's field.
        if is_labelled_form and OBJECT_START.match(body.read(0, SNIFFED_BYTES)):
            require_known_charset(content_type, may_be_wide=False)
            if body.spells([_AMPERSAND]):
                raise self.unclear()
            content_type = "application/json"
        super().read_body(body, content_type, max_json)

    def _take_form_field(self, path: FieldPath, field: FormField) -> None:
        # This is our field, or an object that leads to it. It must have the policy's spelling.
        if not f"{self._field}.".startswith(f"{field.name}."):
            raise self.unclear()
        if field.filename is not None:  # Frameworks keep files apart from fields, and would find no value.
            raise self.unclear()
        super()._take_form_field(path, field)

    def _take_json_field(self, path: FieldPath, value: Any, is_spelt_exactly: bool) -> None:
        # Parsers print `4.0` and `true` in different ways, so only text and whole numbers can choose.
        if not is_spelt_exactly or type(value) not in (str, int):
            raise self.unclear()
        super()._take_json_field(path, value, is_spelt_exactly)

    def _take_non_object(self, path: FieldPath, value: Any) -> None:
        """A list may be a batch of JSON-RPC or GraphQL calls. A text may be JSON that is encoded twice."""
        if type(value) in (list, str):
            raise self.unclear()
