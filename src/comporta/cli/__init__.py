"""The `comporta` command. A command's module is imported only when it runs."""

import os
import sys
from importlib import import_module

from comporta.cli.arguments import build_parser
from comporta.errors import ComportaError


def main(argv: list[str] | None = None) -> None:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.run == "explain:explain" and arguments.account is None and rest and rest[0][:1] != "-":
        # Before Python 3.13, argparse gives up on an optional positional at the first option after it.
        arguments.account, arguments.request = arguments.request, rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    module, _, function = arguments.run.partition(":")
    try:
        getattr(import_module(f"comporta.cli.{module}"), function)(arguments)
        sys.stdout.flush()
    except ComportaError as error:
        sys.exit(f"comporta: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"comporta: this command needs {error.name}. Install Comporta with the extra `gateway`.")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
    except OSError as error:
        sys.exit(f"comporta: {error}")
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        sys.exit(f"comporta: cannot write {text!a} in {error.encoding}. Use UTF-8 in the terminal.")
    except KeyboardInterrupt:
        sys.exit(130)
