"""Resolving the `-c` arguments of `fit` into configuration files, in the order that they apply."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lit_rotinv.errors import InputError
from lit_rotinv.presets import find_preset, list_presets, read_yaml_mapping

CONFIG_FLAGS = ("-c", "--config")
# Matching a package prefix would admit all that its modules import, as in `lit_rotinv.cli.sys`.
TRUSTED_CLASS_PATH = re.compile(
    r"(lit_rotinv\.tasks\.\w+|data_modules\.(images|scenes)\.\w+)\.[A-Z]\w+"
    r"|lit_rotinv\.training\.user_data\.UserData"
    r"|lightning\.pytorch\.(callbacks|plugins|profilers|strategies)\.[A-Z]\w+"
)
CLASS_PATH = re.compile(r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")
CLASS_FLAGS = re.compile(r"--(model|data|network|model\.name|trainer\.(callbacks|plugins)\+?)")
SCENE_PACKAGE = "data_modules.scenes."


class Arguments(NamedTuple):
    """The parser's arguments, the user's own configuration files, and the typed options."""

    resolved: list[str]
    files: list[Path]
    options: list[str]

    def is_set(self, section: str, key: str) -> bool:
        """Return whether the user set a key, on the command line or in a file of their own."""
        flags = {word.partition("=")[0] for word in self.options}
        contents = list(map(read_yaml_mapping, self.files))
        return f"--{section}.{key}" in flags or any(
            key in (content.get(section) or {}) or f"{section}.{key}" in content
            for content in contents
        )


def resolve_preset_arguments(arguments: list[str]) -> Arguments:
    """Order the data preset, the model preset, the user's files, and then the typed options.

    Raises:
        InputError: A preset is missing or repeated, or a run's config.yaml names code to import.
    """
    paths = []
    options = []
    words = iter(arguments)
    for word in words:
        flag, _, value = word.partition("=")
        if flag in CONFIG_FLAGS:
            paths.append(find_preset(value or next(words, ""), "model", "data"))
        else:
            options.append(word)
    flags = {word.partition("=")[0] for word in options}
    bundled = {
        kind: [p for p in paths if p in list_presets(kind).values()] for kind in ("data", "model")
    }
    files = [path for path in paths if not any(path in group for group in bundled.values())]
    asks_for_help = any(re.fullmatch(r"-h|--.*help.*", flag) for flag in flags)
    for kind, group in bundled.items():
        if len(group) > 1 or not (group or files or asks_for_help or f"--{kind}" in flags):
            raise InputError(f"give one {kind} preset with -c: {', '.join(list_presets(kind))}")
    run_files = [path for path in files if path.with_name("run.json").exists()]
    typed_values = {part for word in options for part in word.split("=")}
    for path in run_files:
        for name in set(_find_class_paths(read_yaml_mapping(path))) - typed_values:
            raise InputError(
                f"{path}: names {name}, and a run directory never causes an import. Type that "
                "class path on the command line, or copy the file out of the run if you trust it"
            )
    if len(files) > len(run_files) or any(map(CLASS_FLAGS.fullmatch, flags)):
        allow_local_imports()
    contents = [read_yaml_mapping(path) for path in (*bundled["data"], *files)]
    sections = (content.get("data") for content in contents)
    data_class = [s["class_path"] for s in sections if isinstance(s, dict) and "class_path" in s][
        -1:
    ]
    configs = list(map(str, bundled["data"]))
    for preset in map(read_yaml_mapping, bundled["model"]):
        # A model's crop size and augmentation apply only to the data modules that have them.
        if (data := preset.pop("data", None)) and "--data" not in flags:
            is_scene_data = "".join(data_class).startswith(SCENE_PACKAGE)
            preset |= {"data": data | {"class_path": data_class[0]}} if is_scene_data else {}
        configs.append(json.dumps(preset))
    return Arguments(
        [f"--config={config}" for config in (*configs, *files)] + options, files, options
    )


def allow_local_imports() -> None:
    """Let a class path that the user gave name a module in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _find_class_paths(node: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the strings that the parser might import, other than the trusted classes."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _find_class_paths(value, (*keys, *str(key).split(".")))
    elif isinstance(node, list):
        for value in node:
            yield from _find_class_paths(value, keys)
    elif isinstance(node, str):
        is_value = keys[:1] in (("data",), ("model",)) and len(keys) > 1
        is_value = is_value and keys[-1] not in ("class_path", "name")
        # The parser reads a string as inline YAML or as the path of a further file.
        is_nested = not is_value and re.search(r"class_path|\.(ya?ml|json)$", node)
        # Only these positions check the base class before they instantiate.
        is_checked = keys[:1] == ("trainer",) or keys[1:] in ((), ("class_path",))
        is_trusted = is_checked and TRUSTED_CLASS_PATH.fullmatch(node)
        is_foreign = CLASS_PATH.fullmatch(node.strip()) and not is_trusted
        if is_nested or (is_foreign and not is_value):
            yield node
