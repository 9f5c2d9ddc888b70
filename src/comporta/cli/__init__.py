"""The `comporta` command.

A command's module is imported only when that command runs. This keeps `--help` fast, and lets most commands
work without the optional dependencies of `comporta[gateway]`.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module

from comporta.cli.arguments import build_parser
from comporta.errors import ComportaError

# This is the status that a shell reports for a program that Ctrl-C has ended.
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> None:
    arguments = _parse(argv)
    # `run` names the function of the chosen command, such as "accounts:create_account".
    module_name, _, function_name = arguments.run.partition(":")
    try:
        command = getattr(import_module(f"comporta.cli.{module_name}"), function_name)
        if arguments.preview:
            _preview(command, arguments)
        else:
            command(arguments)
        # Flushing here lets the handlers below catch a failure to write the last of the output.
        sys.stdout.flush()
    except ComportaError as error:
        sys.exit(f"comporta: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"comporta: this command needs {error.name}. Install Comporta with the extra `gateway`.")
    except BrokenPipeError:
        # The program that reads the output, such as `head`, has exited. Python flushes standard output once
        # more as it exits, which would fail again. So the rest of the output goes to the null device.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"comporta: {error}")
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        sys.exit(f"comporta: cannot write {text!a} in {error.encoding}. Use UTF-8 in the terminal.")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _preview(command: Callable[[Namespace], None], arguments: Namespace) -> None:
    """Run a command whose change stops just before it would be written, and print what it would do."""
    from comporta.cli.common import print_preview
    from comporta.management.review import Previewed

    try:
        command(arguments)
    except Previewed as stopped:
        print_preview(stopped.preview, arguments.json)


def _parse(argv: list[str] | None) -> Namespace:
    parser = build_parser()
    arguments, left_over = parser.parse_known_args(argv)
    # Before Python 3.13, argparse misreads `explain acme --sandbox "GET /"`. It skips the optional account,
    # takes "acme" for the request, and leaves the real request over. These lines move both into place.
    has_spare_positional = bool(left_over) and not left_over[0].startswith("-")
    if arguments.run == "explain:explain" and arguments.account is None and has_spare_positional:
        arguments.account = arguments.request
        arguments.request = left_over.pop(0)
    if left_over:
        parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    return arguments
