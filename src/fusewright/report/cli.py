"""The `fusewright` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from fusewright.errors import FusewrightError
from fusewright.report import bench, commands, saved

# Each adds its subcommands, with `set_defaults(run=function)`. That function takes the parsed arguments and may return
# an exit status. A FusewrightError or an OSError from it is shown as a message, without a traceback.
COMMANDS: tuple[Callable[[Any], None], ...] = (commands.add_commands, bench.add_commands, saved.add_commands)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fusewright", description="A compiler for PyTorch programs.")
    parser.add_argument("--version", action="version", version=f"fusewright {metadata.version('fusewright')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_commands in COMMANDS:
        add_commands(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (FusewrightError, OSError) as error:
        print(f"fusewright: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
