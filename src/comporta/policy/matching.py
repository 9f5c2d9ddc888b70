"""Finds a request's route, however the request is spelt.

Applications differ in what they decode and tidy before routing. So an unusual path is read in
every way that one might, and the readings must agree.
"""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from comporta.policy.routes import Route
from comporta.policy.templates import Segment

Match = tuple[Route, list[str]]  # with the values of its path parameters

# A path that every application reads alike, letter case aside.
_is_plain = re.compile(r"(?:/[\w~!$&'()*+,=:@-][\w.~!$&'()*+,=:@-]*)+", re.ASCII).fullmatch
_PATH_PARAMETERS = re.compile(";[^/]*")
_has_control = re.compile(r"[\x00-\x1f\x7f]").search


class _Node:
    __slots__ = ("fixed", "routes", "sole_parameter", "tails", "varying")

    def __init__(self) -> None:
        self.fixed: dict[str, _Node] = {}
        self.varying: list[tuple[Segment, _Node]] = []  # those with the most fixed text first
        self.sole_parameter: _Node | None = None  # if `varying` holds only a bare parameter
        self.routes: dict[str, Route] = {}  # by method
        self.tails: dict[str, Route] = {}

    def add(self, route: Route, segments: Iterable[Segment]) -> None:
        node = self
        for before, parameter, after in segments:
            if parameter is None:
                node = node.fixed.setdefault(before, _Node())
            else:
                varying = dict(node.varying)
                child = varying.setdefault(Segment(before, "", after), _Node())
                node.varying = sorted(varying.items(), key=lambda each: -len(each[0].before + each[0].after))
                node.sole_parameter = child if list(varying) == [Segment("", "", "")] else None
                node = child
        by_method = node.tails if route.template.tail else node.routes
        by_method.update(dict.fromkeys(route.methods or ["*"], route))
        if "GET" in route.methods:
            by_method.setdefault("HEAD", route)

    def could_start_with(self, readings: list[list[str]]) -> bool:
        """Whether some route could match a path made of any of these segments."""
        named = any(part in self.fixed for reading in readings for part in reading)
        return named or bool(self.routes or self.tails or self.varying)

    def match(self, method: str, parts: list[str]) -> Match | None:
        """Like `find`, but first with no turning back, which is enough for nearly every request."""
        node, arguments = self, []
        for part in parts:
            child = node.fixed.get(part)
            if child is None:
                child = node.sole_parameter
                if child is None:
                    return self.find(method, parts)
                arguments.append(part)
            node = child
        route = node.routes.get(method)
        return (route, arguments) if route else self.find(method, parts)

    def find(self, method: str, parts: list[str], depth: int = 0) -> Match | None:
        if depth == len(parts):
            if route := self.routes.get(method) or self.routes.get("*"):
                return route, []
        else:
            part = parts[depth]
            if (child := self.fixed.get(part)) and (match := child.find(method, parts, depth + 1)):
                return match
            for segment, child in self.varying:
                if (value := segment.capture(part)) and (match := child.find(method, parts, depth + 1)):
                    match[1].insert(0, value)
                    return match
        if self.tails and (route := self.tails.get(method) or self.tails.get("*")):
            # `/files/*` guards `/files` too, but does not open it.
            return None if route.public and 0 < depth == len(parts) else (route, ["/".join(parts[depth:])])
        return None


class RouteTable:
    def __init__(self, routes: list[Route], fallback: Route) -> None:
        self.routes, self.fallback = routes, fallback
        self._exact, self._loose = _Node(), _Node()
        for route in routes:
            segments = route.template.segments
            self._exact.add(route, segments)
            folded = [Segment(before.casefold(), name, after.casefold()) for before, name, after in segments]
            self._loose.add(route, [segment for segment in folded if segment != Segment("")])
        self._all_plain = all(_is_plain_lower(route.template.segments) for route in routes)
        self._fixed: dict[tuple[str, str], Match | None] = {}
        for route in routes:
            if not route.template.parameters:
                for method in route.methods:
                    self._fixed[method, route.template.path] = self.match(method, route.template.path)

    def match(self, method: str, path: str, raw_path: bytes | None = None, also: str = "") -> Match | None:
        """The route of a decoded path, or None if that depends on how the application reads it.

        `also` is a second method that the application might take the request for.
        """
        encoded = raw_path.decode("latin-1") if raw_path and 37 in raw_path else None  # 37 is %
        if not encoded and not also:
            if match := self._fixed.get((method, path)):
                return match
            if _is_plain(path):
                match = self._exact.match(method, path[1:].split("/"))
                if self._all_plain and path.islower():
                    return match or (self.fallback, [])
                return self._agreed([match, self._loose.match(method, path[1:].lower().split("/"))])
        if not path.startswith("/") or _has_control(path):
            return (self.fallback, []) if (method, path) == ("OPTIONS", "*") else None

        readings = _readings(path, encoded)
        if any("." in reading or ".." in reading for reading in readings):
            # Servers resolve dot segments before or after each other step, so no list of readings is whole.
            return None if self._loose.could_start_with(readings) else (self.fallback, [])

        as_sent = path[1:].split("/")
        if encoded:
            # Text that had no need of encoding stays encoded: some routers match before they decode.
            as_sent = [_decoded_if_needed(part) for part in encoded[1:].split("/")]
        exact = [self._exact.find(method, as_sent), self._exact.find(method, path[1:].split("/"))]
        matches = exact + [
            self._loose.find(each, reading)
            for reading in readings
            for each in ((method, also) if also else (method,))
        ]
        return self._agreed(matches)

    def _agreed(self, matches: list[Match | None]) -> Match | None:
        found = {match[0]: match for match in matches if match}  # the last reading is the tidiest
        if not found:
            return self.fallback, []
        route, *others = found
        if others and not all(each.is_only_open and each.openness == route.openness for each in found):
            return None
        return None if route.openness > self.fallback.openness and None in matches else found[route]


def _is_plain_lower(segments: tuple[Segment, ...]) -> bool:
    fixed = "".join(segment.before + segment.after for segment in segments)
    return fixed.isascii() and fixed == fixed.lower() and Segment("") not in segments[1:]


def _decoded_if_needed(part: str) -> str:
    decoded = unquote(part)
    return decoded if quote(decoded, safe="~!$&'()*+,=:@").lower() == part.lower() else part


def _readings(path: str, encoded: str | None) -> list[list[str]]:
    """The segments that an application could end up with, in lower case."""
    sent = encoded or path
    texts = [path, unquote(_PATH_PARAMETERS.sub("", sent)), unquote(path)]  # the last is decoded twice
    splits = [[unquote(part) for part in sent.split("/")]] if encoded else []
    splits += [
        text.split("/") for text in dict.fromkeys([*texts, *(each.replace("\\", "/") for each in texts)])
    ]
    readings: dict[tuple[str, ...], None] = {}
    for split in splits:
        parts = [part.casefold() for part in split]
        for each in (parts, [part.partition(";")[0].strip() for part in parts]):
            readings[tuple(filter(None, each))] = None
    return [list(reading) for reading in readings]
