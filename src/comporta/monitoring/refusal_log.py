"""A line of JSON for each refusal, up to a number each second.

A line holds no path, query or header, since callers put secrets in all three.
"""

import json
import logging
import threading
from collections import Counter
from datetime import UTC, datetime

from comporta.clock import Clock
from comporta.dialects.causes import CAUSES
from comporta.engine.context import Context
from comporta.engine.decisions import refusal_by
from comporta.engine.meters import Reading
from comporta.engine.request import Refusal

LINES_PER_SECOND = 10  # for each cause, so that a flood of one hides no other

_log = logging.getLogger("comporta.refusals")
_LEVELS = {"refused": logging.INFO, "shadowed": logging.WARNING}


class RefusalLog:
    def __init__(self, now: Clock) -> None:
        self._now = now
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._seen: Counter[tuple[str, str]] = Counter()

    def refused(self, context: Context, refusal: Refusal) -> None:
        if self._has_room("refused", refusal.cause):
            self._write_request("refused", context, refusal)

    def shadowed(self, context: Context, reading: Reading) -> None:
        if self._has_room("shadowed", reading.limit.cause):
            self._write_request("shadowed", context, refusal_by(reading))

    def turn_over(self) -> None:
        """Say how many lines were left out, and make room for more."""
        with self._lock:
            seen, self._seen = self._seen, Counter()
        for (event, cause), count in seen.items():
            if count > LINES_PER_SECOND:
                self._write(_LEVELS[event], "skipped", of=event, cause=cause, count=count - LINES_PER_SECOND)

    def _has_room(self, event: str, cause: str) -> bool:
        if not _log.isEnabledFor(_LEVELS[event]):
            return False
        with self._lock:
            self._seen[event, cause] += 1
            return self._seen[event, cause] <= LINES_PER_SECOND

    def _write_request(self, event: str, context: Context, refusal: Refusal) -> None:
        caller, status = context.principal and context.principal.caller, CAUSES[refusal.cause].status
        self._write(
            _LEVELS[event],
            event,
            status=status,
            cause=refusal.cause,
            code=context.policy.dialect.wordings[refusal.cause].code,
            limit=refusal.figures.get("name") if status == 429 else None,
            retry_after=refusal.retry_after,
            method=context.request.method[:16],
            route=context.route.name,
            origin=context.origin.address,
            account=caller and str(caller.account),
            environment=caller and caller.environment,
            api_key_id=caller and caller.api_key_id,
        )

    def _write(self, level: int, event: str, **members: object) -> None:
        at = datetime.fromtimestamp(self._now(), UTC).isoformat(timespec="milliseconds")
        known = {name: value for name, value in members.items() if value is not None}
        # Escaped to ASCII, so that no name can break the line or steer a terminal.
        _log.log(level, "%s", json.dumps({"at": at, "event": event, **known}, default=str))
