"""`comporta usage`."""

from argparse import Namespace

from comporta.cli.common import open_gate, print_json, print_table


def usage(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        found = gate.usage(arguments.account, sandbox=arguments.sandbox)
    if arguments.json:
        return print_json(found.document())
    print(f"{found.account}: plan {found.plan}, {found.environment}, {found.timezone}")
    rows = (
        [
            each.name,
            f"{each.limit}/{each.period}",
            each.remaining,
            each.day,
            each.month,
            each.resets_at.isoformat(),
        ]
        for each in found.quotas
    )
    return print_table(["quota", "limit", "remaining", "today", "this month", "resets"], rows)
