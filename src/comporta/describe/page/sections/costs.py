"""The section on what routes cost in units, such as tokens."""

from collections.abc import Iterator

from comporta.describe.description import RouteDescription, with_their_cases
from comporta.describe.page.document import Block, Code
from comporta.describe.page.facts import PageFacts
from comporta.describe.page.phrases import Figure, Translator
from comporta.policy.costs import Cost


def section(facts: PageFacts, say: Translator) -> Iterator[Block]:
    # A route's costs are the same on every plan, so its first description will do.
    routes = [descriptions[0] for descriptions in facts.listed_routes.values()]
    costs = [entry.cost for each in with_their_cases(routes) for entry in each.own_costs]
    if not costs:
        return
    yield say.heading("costs")
    yield say.paragraph("costs.about")
    if rows := [row for description in routes for row in _rows(description, say)]:
        yield say.table(["route", "unit", "reserved", "settled"], rows)
    # Each note names a phrase, such as "costs.fits". Some apply only with, or only without, a vendor.
    is_limited = any(limit.unit for limit in facts.limits)
    notes = ["fits"] if is_limited else []
    if facts.setup.only_deciding:  # The other notes are about answers, which such a gate never sees.
        yield say.bullets("costs", [*notes, "request_id"])
        return
    if is_limited:
        notes.append("whole")
    if any(cost.vendor for cost in costs):
        notes += ["estimate", "no_output"]
    if any(not cost.vendor for cost in costs):
        notes.append("no_figure")
    yield say.bullets("costs", [*notes, "replay", "request_id"])


def _rows(description: RouteDescription, say: Translator) -> Iterator[list[Figure]]:
    """A row for each of a route's costs, and one for each way in which its cases reserve and settle."""
    route = Code(description.route_name)
    for entry in description.unit_costs:
        yield [route, *_cells(entry.cost, say)]

    # The price list has the weights and the fixed costs, so cases that differ only in those share a row.
    names_by_cells: dict[tuple[Figure, ...], list[Code]] = {}
    for each in description.cases:
        for entry in each.own_costs:
            if each.case and not entry.cost.is_fixed:
                names_by_cells.setdefault(_cells(entry.cost, say), []).append(Code(each.case.name))
    for cells, names in names_by_cells.items():
        is_for_all = len(names) == len(description.cases)
        yield [route if is_for_all else say("costs.in_cases", route=route, cases=say.joined(names)), *cells]


def _cells(cost: Cost, say: Translator) -> tuple[Figure, ...]:
    """The unit, the reservation and the final cost. They are tuples, so that equal rows can be found."""
    figures = (cost.unit, _reserved(cost, say), _settled(cost, say))
    return tuple(tuple(say.joined([figure])) for figure in figures)


def _reserved(cost: Cost, say: Translator) -> Figure:
    """State what a request reserves. Each step wraps the words of the step before it."""
    reserved: Figure = say("costs.batch") if cost.batch else cost.amount
    if cost.fields:
        fields = say.joined(map(Code, cost.fields), say.phrases["costs"]["otherwise"])
        phrase = "costs.largest" if len(cost.fields) > 1 else "costs.fields"
        reserved = say(phrase, fields=fields, default=reserved)
        # A request can ask a model for several answers, which multiplies the reservation.
        if cost.vendor and cost.vendor.choice_fields:
            reserved = say("costs.choices", amount=reserved, field=Code(cost.vendor.choice_fields[0]))
    if cost.reserves_input:
        reserved = say("costs.input", amount=reserved)
    if cost.per_byte:
        reserved = say("costs.per_byte", amount=reserved, per_byte=float(cost.per_byte))
    if cost.weights and cost.depends_on_body:
        reserved = say("costs.weighted", amount=reserved)
    return reserved


def _settled(cost: Cost, say: Translator) -> Figure:
    """State where the final cost is read from."""
    if cost.paths:
        return say("costs.response", name=say.joined([Code(".".join(path)) for path in cost.paths], " + "))
    if cost.header:
        return say("costs.header", name=Code(cost.header))
    if cost.weights:
        return say("costs.weighted", amount=say("costs.tokens"))
    return say("costs.tokens" if cost.vendor else "costs.reserved")
