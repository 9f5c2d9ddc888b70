"""`comporta serve`."""

from argparse import Namespace

from comporta.accounts.registry import checked
from comporta.gateway import server
from comporta.policy import values


def serve(arguments: Namespace) -> None:
    upstream = checked("--upstream", values.upstream, arguments.upstream)
    server.serve(
        arguments.policy, arguments.store, upstream, arguments.host, arguments.port, arguments.workers
    )
