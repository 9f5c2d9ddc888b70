"""Matches a path that applications could read in several ways, such as `//items/%37;v=1/`.

Applications differ in what they decode and tidy before routing. So Comporta matches every reading of the
path, and the matches must agree. If they do not, the path has no route and the engine refuses the request.

A *reading* is the list of segments that one kind of application ends up with. A *match* is a route and the
values of its path parameters. The *exact* tree has the routes as the policy spells them, and the *loose*
tree has them in lower case and with no trailing slash. The *fallback* is for paths that match no route.
"""

import re

from comporta.policy.routes.alias_matching import AliasMatcher
from comporta.policy.routes.aliases import slash_toggled
from comporta.policy.routes.readings import readings_of, segments_as_sent
from comporta.policy.routes.tree import Match, RouteTrees

_has_control_character = re.compile(r"[\x00-\x1f\x7f]").search


class OddPathMatcher:
    def __init__(self, trees: RouteTrees, aliases: AliasMatcher) -> None:
        self._exact = trees.exact
        self._loose = trees.loose
        self._fallback = trees.fallback
        self._aliases = aliases

    def match(self, method: str, path: str, encoded: str | None, also: str) -> Match | None:
        """The match for any path, or None if the path is malformed or its readings disagree.

        `path` is percent-decoded. `encoded` is the path as it was sent, or None if it had no `%`. `also` is
        a second method that the application might take the request for, or is empty.
        """
        # `OPTIONS *` asks about the whole server, and is the one valid request with no path.
        if (method, path) == ("OPTIONS", "*"):
            return self._fallback, []
        if not path.startswith("/") or _has_control_character(path):
            return None

        readings = readings_of(path, encoded)
        if any("." in reading or ".." in reading for reading in readings):
            return self._match_with_dot_segments(readings)

        methods = (method, also) if also else (method,)
        # A strict router matches the path before or after decoding it. A lenient one tidies it first.
        as_sent = self._exact.find(method, segments_as_sent(path, encoded))
        as_decoded = self._exact.find(method, path[1:].split("/"))
        tidied = [self._loose.find(each, reading) for reading in readings for each in methods]
        if match := self.agreed([as_sent, as_decoded, *tidied]):
            return self._aliases.add_rules(match, methods, readings)

        # The matches disagree. A trailing slash may be the cause, if there is only one tidied match and the
        # two strict matches have the same route.
        if len(tidied) == 1 and as_sent and as_decoded and as_sent[0] is as_decoded[0]:
            return self.match_either_slash(method, path, tidied[0], readings[0])
        return None

    def _match_with_dot_segments(self, readings: list[list[str]]) -> Match | None:
        """Lets a path such as `/a/../b` through only if it cannot lead to any route.

        A server may resolve `.` and `..` before or after any other step, so no list of readings is
        complete. Any segment might end up first in the path, with or without a suffix such as `.json`.
        """
        without_suffixes = [[part.partition(".")[0] for part in reading] for reading in readings]
        if self._loose.could_start_with(readings + without_suffixes):
            return None
        return self._fallback, []

    def agreed(self, matches: list[Match | None]) -> Match | None:
        """The match on which all readings of a path agree, or None if they disagree.

        `matches` has an item for each reading, which is None where that reading matches no route.
        """
        # A later reading is tidier, so its arguments replace those of an earlier one.
        by_route = {match[0]: match for match in matches if match}
        if not by_route:
            return self._fallback, []
        route, *others = by_route

        # Different routes count as agreeing only if all are public, or all exempt, and none has another rule.
        if others and not all(each.is_only_open and each.openness == route.openness for each in by_route):
            return None
        # A reading that matches no route falls under the fallback, so `route` must not be more open than it.
        # The callers' page is safe however it is spelt, since such a request never reaches the application.
        is_callers_page = route.serves in ("docs", "error_entry")
        if None in matches and route.openness > self._fallback.openness and not is_callers_page:
            return None
        return by_route[route]

    def match_either_slash(
        self, method: str, path: str, tidied: Match | None, reading: list[str]
    ) -> Match | None:
        """Matches a path whose route changes when a trailing slash is added or removed.

        Say the routes are `/admin/*` and `/admin`. As it is spelt, the path `/admin/` matches `/admin/*`.
        Without its slash it matches `/admin`, and that match is `tidied`. The application may serve the
        path as either route, or redirect it, so the request gets the rules of both. The result is None if
        the slash is not the cause of the difference.
        """
        as_spelt = self._exact.find(method, path[1:].split("/"))
        toggled = self._exact.find(method, slash_toggled(path)[1:].split("/"))
        if not (as_spelt and toggled and tidied):
            return None
        spelt_route, _ = as_spelt
        toggled_route, _ = toggled
        tidied_route, tidied_arguments = tidied
        # The slash is the cause only if toggling it leads to the tidied route. A route that Comporta
        # answers itself cannot take on another route's rules.
        if toggled_route is not tidied_route or spelt_route.serves:
            return None
        # The last argument adds the rules of the tidied route to those of the route as spelt.
        return self._aliases.add_rules(as_spelt, (method,), [reading], {tidied_route: tidied_arguments})
