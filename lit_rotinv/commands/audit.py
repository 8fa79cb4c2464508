"""`rotinv audit`."""

import argparse
from pathlib import Path

from lit_rotinv.commands.options import add_device_option, add_network_option
from lit_rotinv.hardware import configure_malloc
from lit_rotinv.training.run_audit import audit_run


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.epilog = "Without --images it uses the run's test set, or that of --data.root OTHER."
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument("--images", type=Path, help="an image or a directory, without labels")
    parser.add_argument("--limit", type=int, help="the number of images; default: 500, or 8 scenes")
    parser.add_argument("--out", type=Path, help="the output directory; default: RUN/audit")
    add_device_option(parser)
    add_network_option(parser)
    options, overrides = parser.parse_known_args(arguments)
    if options.images and overrides:
        parser.error(f"--images cannot be combined with {' '.join(overrides)}")
    configure_malloc()
    output_directory = options.out or options.run / "audit"
    result, image_count = audit_run(
        options.run,
        output_directory,
        options.images,
        options.limit,
        overrides,
        options.network,
        options.device,
    )
    print(f"{result}\nAudited {image_count} image(s); the results are in {output_directory}")
