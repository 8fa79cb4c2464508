"""The bundled YAML files."""

import difflib
from pathlib import Path
from typing import Any

import yaml

from lit_rotinv.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parent
# The wheel has conf inside the package; a checkout has it next to the package.
CONF_DIRECTORY = PACKAGE_DIRECTORY / "conf"
if not CONF_DIRECTORY.is_dir():
    CONF_DIRECTORY = PACKAGE_DIRECTORY.parent / "conf"


def list_presets(*kinds: str) -> dict[str, Path]:
    """Return the presets of `kinds` (model, data or profile) by name."""
    return {
        path.stem: path for kind in kinds for path in sorted((CONF_DIRECTORY / kind).glob("*.yaml"))
    }


def find_preset(name: str, *kinds: str) -> Path:
    """Return the file `name` if it exists, or else the bundled preset of that name."""
    presets = list_presets(*kinds)
    if Path(name).is_file():
        return Path(name)
    if name not in presets:
        matches = difflib.get_close_matches(name, presets, 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"Presets: {', '.join(presets)}."
        raise InputError(f"{name}: no such preset or file. {hint}")
    return presets[name]


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, or raise `InputError`."""
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: must be a YAML mapping of `name: value`")
    return content
