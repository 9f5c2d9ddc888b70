"""The ledger of format 2. It divided a counter's growth among the plan, the credits and overage."""

from datetime import date

from msgspec import Struct, json

from comporta.billing.ledger import Split

_INCLUDED, _OVERAGE = "included", "overage"  # any other source is a credit's id after a `+`


class OldCredit(Struct):
    id: str
    amount: int
    left: int
    added_at: float
    expires_at: float | None = None
    quota: str = ""  # only a receipt has it


class Cycle(Struct):
    """One period of one quota."""

    label: str
    first_day: date
    last_day: date
    included: int
    overage: int
    spent: list[tuple[str, int]]  # by source, in order
    returned: int = 0  # of the included amount, by resets
    earlier: tuple[int, int] = (0, 0)  # credits and overage in its counter that closed cycles have billed

    @property
    def is_daily(self) -> bool:
        return self.label == self.first_day.isoformat()

    @property
    def paid(self) -> Split:
        included, overage = (
            sum(amount for source, amount in self.spent if source == wanted)
            for wanted in (_INCLUDED, _OVERAGE)
        )
        return Split(included, sum(amount for _, amount in self.spent) - included - overage, overage)


class OldLedger(Struct):
    credits: list[OldCredit] = []  # in the order that they are spent
    cycles: list[Cycle] = []  # the last two
    closed: dict[date, tuple[int, int]] = {}  # the credits and overage of older ones, by their first day
    expired: list[OldCredit] = []  # in the last 31 days

    def catch_up(self, cycle: Cycle, used: int) -> None:
        """Divide what the cycle's counter has moved since the ledger was written."""
        credits = {"+" + each.id: each for each in self.credits}
        growth = used - sum(cycle.earlier) - cycle.paid.total
        while growth < 0 and cycle.spent:  # a reservation was given back
            source, amount = cycle.spent.pop()
            back = min(amount, -growth)
            growth += back
            if source in credits:
                credits[source].left += back
            if back < amount:
                cycle.spent.append((source, amount - back))
        rooms = [(_INCLUDED, cycle.included + cycle.returned - cycle.paid.included)]
        rooms += [(source, each.left) for source, each in credits.items()]
        rooms.append((_OVERAGE if cycle.overage else _INCLUDED, growth))
        for source, room in rooms:
            if (amount := min(room, growth)) > 0:
                growth -= amount
                cycle.spent.append((source, amount))
                if source in credits:
                    credits[source].left -= amount

    def periods(self) -> list[tuple[date, Split]]:
        """What credits and overage paid for in each period, by its first day."""
        closed = [(day, Split(0, *figures)) for day, figures in self.closed.items()]
        return closed + [
            (each.first_day, Split(0, each.paid.credits, each.paid.overage)) for each in self.cycles
        ]


decode_old_ledgers = json.Decoder(dict[str, OldLedger]).decode
