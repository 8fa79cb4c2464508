"""`rotinv sweep`."""

import argparse
import shlex
from pathlib import Path

from lit_rotinv.presets import list_presets
from lit_rotinv.training.sweep import Sweep


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    defaults = vars(Sweep())
    parser.add_argument("--params", type=Path, help="a YAML file of the five options below")
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), help=f"default: {default!r}")
    parser.add_argument("--model", choices=list_presets("model"), help="only this model's runs")
    parser.add_argument("--match", default="", help="only directories that this regex matches")
    parser.add_argument(
        "--prune",
        action="store_true",
        help="delete --model's runs that a sweep made and no longer lists",
    )
    parser.add_argument("--dry", action="store_true", help="only print what would be done")
    parser.add_argument(
        "--plans", type=Path, help="only write each model's dependencies here, for DVC"
    )
    options = parser.parse_args(arguments)
    sweep = Sweep.from_params(options.params, {name: getattr(options, name) for name in defaults})
    if options.plans:
        sweep.write_plans(options.plans)
        return
    if options.model and options.prune:
        for path in sweep.prune(options.model, options.dry):
            print(f"# {'Would prune' if options.dry else 'Pruned'} {path}")
    for profile_run, command in sweep.list_commands(options.model, options.match):
        print(shlex.join(["rotinv", *command]), flush=True)
        if not options.dry:
            sweep.execute(profile_run, command)
