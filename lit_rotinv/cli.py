"""The `rotinv` command. It imports a command's libraries only when that command runs."""

import argparse
import atexit
import gc
import io
import logging
import os
import signal
import sys
from functools import cache
from importlib import import_module
from types import ModuleType

from lit_rotinv.errors import InputError

COMMANDS = {
    "fit": "train a model, and test it under rotation",
    "test": "test a run again, on its own data or on other data",
    "audit": "show where a run's predictions change under rotation",
    "predict": "label images, and make maps of rasters",
    "assess": "compare a map with reference polygons, points or a raster",
    "models": "list the models",
    "example": "generate an orthophoto with polygons, to try the commands on",
    "export": "write a run's model as ONNX, or as an MLflow model",
    "report": "make tables and figures from runs",
    "sweep": "train the runs that a pipeline profile lists",
    "publish": "copy the MLflow store into mlruns/, for `dvc push`",
    "restore": "add the runs in mlruns/ to the MLflow store, after `dvc pull`",
}


def _discard_error_output() -> None:
    """Hide Triton's report of frozen objects as leaks. Freeing them at exit would take seconds."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@cache
def _import_command(command: str) -> ModuleType:
    # The libraries' objects live to the end; garbage collection over them slows start and exit.
    gc.disable()
    atexit.register(_discard_error_output)
    try:
        return import_module(f"lit_rotinv.commands.{command}")
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        "rotinv",
        usage="rotinv COMMAND ...",
        description="Image models that do not care which way is up. Each command has a --help.",
        epilog="commands:\n" + "\n".join(f"  {name:9}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    for package in ("lit_rotinv", "data_modules"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parser = argparse.ArgumentParser(f"rotinv {command}", description=COMMANDS[command])
    try:
        _import_command(command).run(parser, arguments[1:])
    except (InputError, OSError) as error:
        print(f"rotinv {command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
