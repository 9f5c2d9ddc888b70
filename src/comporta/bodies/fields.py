"""Finding the batch and the period's ends wherever an application could read them."""

import re
from typing import Any

from comporta.bodies.byte_range import ByteRange
from comporta.bodies.errors import BodyRefused
from comporta.bodies.forms import Field, multipart_fields, unquote, urlencoded_fields
from comporta.bodies.json_outline import Path, outline, wanted_for
from comporta.bodies.media import FORM, is_multipart, media_type, parameters, sole_parameter
from comporta.bodies.rules import BodyRules

_MAX_DATE = 96
_SEGMENT = re.compile(r"[^.\[\]]+")
_FORM_START = re.compile(rb"[\w%.*~+&=-][^\x00]?$")
_JSON_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*[\[{]")
# In any other charset (UTF-7, EBCDIC) the same bytes could spell other names.
_LATIN_CHARSET = re.compile(r"iso-?8859-?15?|latin-?1|(windows|cp)-?1252", re.IGNORECASE)
_ASCII_CHARSET = re.compile(rf"utf-?8|(us-)?ascii|{_LATIN_CHARSET.pattern}", re.IGNORECASE)
_WIDE_CHARSET = re.compile(r"utf-?(16|32)-?([bl]e)?", re.IGNORECASE)


def path_of(name: str) -> Path:
    """`a.b` and `a[b]` are one path. Letter case is ignored, as Go and ASP.NET ignore it."""
    return tuple(_SEGMENT.findall(name.strip().casefold()))


class Reading:
    """What one way of reading a request finds: as JSON, as a form, or from the query."""

    def __init__(self, rules: BodyRules) -> None:
        self.items = 0
        self.dates: dict[Path, set[str]] = {}
        self._rules = rules
        self._batch = path_of(rules.batch.field) if rules.batch else None
        self._ends = {path_of(rules.period.start), path_of(rules.period.end)} if rules.period else set()
        watched = self._ends if self._batch is None else {self._batch, *self._ends}
        self._parents = wanted_for(watched)
        self._wanted = watched | set(self._parents)
        self._item_labels: set[str] = set()
        self._json_left = rules.max_json

    def read_json(self, document: ByteRange, path: Path = (), is_latin: bool = False) -> None:
        self._json_left -= document.size
        if self._json_left < 0:
            raise BodyRefused("json_too_large", limit=self._rules.max_json)
        # Accents that are not UTF-8 can only be in text that does not matter, unless a name here has one.
        is_lenient = is_latin and all(name.isascii() for each in self._wanted for name in each)
        errors = "replace" if is_lenient else "strict"
        counted = {} if self._batch is None else {self._batch: self._add_items}
        self._read_value(path, outline(document, self._parents, self._rules.max_depth, path, counted, errors))

    def read_urlencoded(self, encoded: bytes) -> None:
        for name, value in urlencoded_fields([encoded]):
            if self._concerns(path_of(name)):
                self._read_field(Field(name, ByteRange.of(unquote(value))))

    def read_multipart(self, body: ByteRange, content_type: str) -> None:
        for field in multipart_fields(body, content_type):
            if self._concerns(path_of(field.name)):
                require_known_charset(field.content_type, wide=False)
                self._read_field(field)

    def _concerns(self, path: Path) -> bool:
        return bool(path) and (path in self._wanted or self._is_item(path) or path[:-1] in self._ends)

    def _is_item(self, path: Path) -> bool:
        return bool(self._batch) and path[: len(self._batch or ())] == self._batch

    def _read_field(self, field: Field) -> None:
        path, content = path_of(field.name), field.plain_content
        if path in self._ends:
            self._add_date(path, content.read(0, _MAX_DATE).decode(errors="replace"))
        elif path[:-1] in self._ends:
            raise BodyRefused("period_unreadable", field=".".join(path[:-1]))
        elif path in self._parents:
            if content.size:
                self.read_json(content, path)
        elif path != self._batch and "[]" not in field.name:
            # `items[7][id]` and `items[7][name]` belong to one item.
            label = path[len(self._batch or ())]
            self._add_items(label not in self._item_labels)
            self._item_labels.add(label)
        elif path == self._batch and _opens_array(content):
            self.read_json(content, path)
        elif field.filename is None and not self.items and not _JSON_START.match(content.read(0, 64)):
            # Frameworks that accept `items=a,b,c` split only a field that comes once.
            self._add_items(1 + sum(chunk.count(b",") for chunk in content.chunks()))
        else:
            self._add_items(1)

    def _read_value(self, path: Path, value: Any) -> None:
        """`value` is an outline, whose batch has been counted."""
        if value is None:
            return
        if path == self._batch:
            if type(value) is not list:
                raise BodyRefused("batch_not_a_list", field=".".join(path) or "$")
        elif path in self._ends:
            if type(value) is not str:
                raise BodyRefused("period_unreadable", field=".".join(path))
            self._add_date(path, value[:_MAX_DATE])
        elif type(value) is tuple:
            for name, member in value:
                self._read_value((*path, name.casefold()), member)
        # The body may be a list whose period is in the query.
        elif not (type(value) is list and not path and self._batch is None):
            raise BodyRefused("not_an_object", field=".".join(path) or "$")

    def _add_items(self, count: int) -> None:
        self.items += count
        limit_batch(self.items, self._rules)

    def _add_date(self, path: Path, text: str) -> None:
        self.dates.setdefault(path, set()).add(text)


def limit_batch(items: int, rules: BodyRules) -> None:
    if rules.batch and items > rules.batch.max_items:
        raise BodyRefused("batch_too_large", limit=rules.batch.max_items)


def readings(body: ByteRange, rules: BodyRules, content_type: str, query: bytes) -> list[Reading]:
    """The Content-Type is a hint only: many applications parse JSON whatever it says."""
    from_query, from_form, from_json = found = [Reading(rules) for _ in range(3)]
    from_query.read_urlencoded(query)
    multipart = is_multipart(content_type)
    urlencoded = media_type(content_type) == FORM
    require_known_charset(content_type, wide=not (multipart or urlencoded))
    if not body.size or (rules.zip and not multipart):
        return found
    must_be_json = rules.batch is not None and not rules.batch.field
    if multipart:
        from_form.read_multipart(body, content_type)
    elif urlencoded:
        from_form.read_urlencoded(body.read(0, body.size))
    if must_be_json or not (multipart or (urlencoded and _FORM_START.match(body.read(0, 2)))):
        charset = parameters(content_type).get("charset", "")
        from_json.read_json(body, is_latin=bool(_LATIN_CHARSET.fullmatch(charset)))
    return found


def _opens_array(content: ByteRange) -> bool:
    for chunk in content.chunks():
        if text := chunk.lstrip(b" \t\r\n\x00\xef\xbb\xbf\xfe\xff"):
            return text.startswith(b"[")
    return False


def require_known_charset(content_type: str, *, wide: bool) -> None:
    if any(name.startswith("charset") for name in parameters(content_type)):
        charset = sole_parameter(content_type, "charset") or ""
        if not (_ASCII_CHARSET.fullmatch(charset) or (wide and _WIDE_CHARSET.fullmatch(charset))):
            raise BodyRefused("unsupported_charset")
