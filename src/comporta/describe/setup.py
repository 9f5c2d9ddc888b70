"""What callers must know of a gate that its policy does not say."""

from dataclasses import replace
from typing import NamedTuple

from comporta.describe.description import BodyEntry, RouteDescription

_UNSEEN_BODY = BodyEntry(
    checks=None, caps=(), is_held=False, spool_cap=None, has_fields_read=False, refuses_background=False
)


class Setup(NamedTuple):
    """How a policy has been put to work."""

    with_identify: bool = False  # The application says who is calling, so no API key or token works.
    only_deciding: bool = False  # This is `comporta serve --decide`, which sees no body and no answer.

    def enforced_part_of(self, description: RouteDescription) -> RouteDescription:
        """The description without the rules that this setup ignores."""
        if not self.only_deciding:
            return description
        return replace(
            description,
            idempotency=description.idempotency._replace(mode="off", reruns=False),
            body=_UNSEEN_BODY,
            cases=tuple(map(self.enforced_part_of, description.cases)),
        )

    def can_refuse_for(self, cause: str) -> bool:
        if cause.startswith("api_key_") or cause == "issuer_unavailable":
            return not self.with_identify
        if cause in ("method_in_body", "incomplete_body"):  # These are otherwise listed for any route.
            return not self.only_deciding
        return True


PLAIN_SETUP = Setup()
