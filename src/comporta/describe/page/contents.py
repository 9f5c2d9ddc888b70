"""Puts the sections of the callers' page in order."""

from comporta.describe.page.document import Page
from comporta.describe.page.facts import PageFacts
from comporta.describe.page.phrases import Translator
from comporta.describe.page.sections import (
    conduct,
    costs,
    errors,
    headers,
    limits,
    prices,
    quotas,
    routes,
    sizes,
)
from comporta.describe.setup import PLAIN_SETUP, Setup
from comporta.policy import Policy

# A section that has nothing to say about a policy yields no blocks.
_SECTIONS = (
    limits.section,
    routes.section,
    headers.section,
    prices.section,
    costs.section,
    quotas.section,
    sizes.section,
    conduct.idempotency_section,
    conduct.retry_section,
    conduct.avoid_section,
    errors.section,
)


def page_of(policy: Policy, setup: Setup = PLAIN_SETUP) -> Page:
    facts = PageFacts(policy, setup)
    say = Translator(policy, setup)
    blocks = [block for section in _SECTIONS for block in section(facts, say)]
    return Page(say.phrases["language"], policy.docs.title or say.phrases["title"], blocks)
