"""What a route asks of a body."""

from dataclasses import dataclass

from comporta.bodies.media import is_multipart

MULTIPART_FRAMING = 64 * 1024
DEFAULT_MAX_JSON = 10_000_000
MAX_JSON_FOR_A_FIELD = 64_000_000  # more than the model vendors take in a request with images
DEFAULT_MAX_DEPTH = 64
DEFAULT_MAX_ZIP = 1_000_000_000
DEFAULT_MAX_FILES = 100_000
DEFAULT_MAX_EXPANDED = 2_000_000_000


@dataclass(frozen=True, slots=True)
class ZipRule:
    max_files: int | None = None
    max_ratio: float | None = None  # needs no default: `expanded_cap` always bounds the work
    max_expanded: int | None = None

    @property
    def file_cap(self) -> int:
        return DEFAULT_MAX_FILES if self.max_files is None else self.max_files

    @property
    def expanded_cap(self) -> int:
        return DEFAULT_MAX_EXPANDED if self.max_expanded is None else self.max_expanded


@dataclass(frozen=True, slots=True)
class BatchRule:
    field: str  # a dotted path; empty means the body itself
    max_items: int


@dataclass(frozen=True, slots=True)
class PeriodRule:
    start: str
    end: str
    max_months: int


@dataclass(frozen=True, slots=True)
class BodyRules:
    max_body: int | None = None
    zip: ZipRule | None = None
    batch: BatchRule | None = None
    period: PeriodRule | None = None
    max_json: int = DEFAULT_MAX_JSON
    max_depth: int = DEFAULT_MAX_DEPTH
    refused_methods: frozenset[str] = frozenset()  # those that a `_method` field may not name

    @property
    def inspects(self) -> bool:
        """Whether the whole body is looked at before the application runs."""
        return bool(self.refused_methods) or self.parses

    @property
    def parses(self) -> bool:
        """Whether the body must be one that we can read, and so not compressed."""
        return bool(self.zip or self.batch or self.period)

    def content_cap(self, content_type: str) -> int | None:
        """The most bytes in a plain body, or in the files of a multipart one. A 413 states this figure."""
        if self.zip:
            return DEFAULT_MAX_ZIP if self.max_body is None else self.max_body
        if not self.parses:
            return self.max_body
        if self.max_body is None:
            return self.max_json
        return self.max_body if is_multipart(content_type) else min(self.max_body, self.max_json)

    def wire_cap(self, content_type: str) -> int | None:
        """The most bytes that may arrive."""
        cap = self.content_cap(content_type)
        return cap + MULTIPART_FRAMING if cap is not None and is_multipart(content_type) else cap
