"""Answers requests for the callers' page, and for the URL in the `type` member of an error's body."""

import re
import secrets
from functools import cached_property
from urllib.parse import quote

from comporta.describe.page import html, markdown
from comporta.describe.page.contents import page_of
from comporta.describe.page.document import Code, ErrorEntry, Page
from comporta.describe.page.phrases import Translator
from comporta.describe.setup import Setup
from comporta.engine.admission import Admission, Answer
from comporta.policy import Policy
from comporta.stores.flows import Flow

_HEADERS = [
    (b"cache-control", b"no-cache"),  # Reloading the policy changes the page.
    (b"vary", b"Accept"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
]

# Anybody can write a link to /errors/ANYTHING, so the page repeats only text that looks like a code.
_looks_like_code = re.compile(r"[\w.-]{1,64}", re.ASCII).fullmatch
# The page for a code with no entry is written once, with this in the place of the code.
_ANY_CODE = secrets.token_hex(16)


class _Formats:
    """A page in both formats. Each is written when it is first needed, and then kept."""

    def __init__(self, page: Page) -> None:
        self._page = page

    @cached_property
    def as_html(self) -> bytes:
        return html.write(self._page).encode()

    @cached_property
    def as_markdown(self) -> bytes:
        return markdown.write(self._page).encode()


class ServedPage(_Formats):
    """One policy's page."""

    def __init__(self, policy: Policy, setup: Setup) -> None:
        page = page_of(policy, setup)
        super().__init__(page)
        self._path = policy.docs.path or "/"
        codes = [block.code for block in page.blocks if isinstance(block, ErrorEntry)]
        self._codes_by_lower_case = {code.lower(): code for code in codes}
        notice = Translator(policy).paragraph("errors.no_entry", code=Code(_ANY_CODE))
        self._for_unknown_code = _Formats(page._replace(blocks=[notice, *page.blocks]))

    def __call__(self, admission: Admission, now: float) -> Flow[Answer]:
        """Answer with the page, or redirect a request for /errors/CODE to that code's entry on the page."""
        yield from ()  # This makes the method a flow, as its caller expects, though it needs no I/O.
        if admission.route.serves == "docs":
            return admission.respond(200, *_in_wanted_format(self, admission))
        requested_code = admission.arguments[0]
        code = self._codes_by_lower_case.get(requested_code.lower())
        if code is None:
            headers, body = _in_wanted_format(self._for_unknown_code, admission)
            shown_code = requested_code if _looks_like_code(requested_code) else "…"
            return admission.respond(404, headers, body.replace(_ANY_CODE.encode(), shown_code.encode()))
        return admission.respond(302, [(b"location", self._link_to_entry(admission, code)), *_HEADERS])

    def _link_to_entry(self, admission: Admission, code: str) -> bytes:
        """A relative link, as in "../limits#CODE" for a request to /errors/CODE.

        An absolute link would break where a proxy or a mount has taken a prefix off the path.
        """
        request = admission.request
        # The link climbs out of each folder of the request's path, and then follows the page's path.
        up_to_root = "../" * (request.path.count("/") - 1)
        page_path = self._path.removeprefix(request.mounted_at + "/").removeprefix("/")
        return f"{up_to_root}{quote(page_path)}#{code}".encode()


def _in_wanted_format(page: _Formats, admission: Admission) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """The headers and the body of the page, in the format that the request asks for."""
    if admission.request.headers.get(b"accept", b"").lower().startswith(b"text/markdown"):
        return [(b"content-type", b"text/markdown; charset=utf-8"), *_HEADERS], page.as_markdown
    return [(b"content-type", b"text/html; charset=utf-8"), *_HEADERS], page.as_html
