"""The `comporta` command. A command's module is imported only when it runs."""

import os
import sys
from importlib import import_module

from comporta.cli.arguments import build_parser
from comporta.errors import ComportaError


def main(argv: list[str] | None = None) -> None:
    arguments = build_parser().parse_args(argv)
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
    except KeyboardInterrupt:
        sys.exit(130)
