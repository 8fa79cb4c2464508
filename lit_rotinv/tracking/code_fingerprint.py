"""The one rule for which code changes invalidate a run, for `fit --overwrite` and for DVC.

A run depends on the syntax trees, without comments and docstrings, of every module that training,
its data module and its architecture import, except those that only draw or record.
"""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from lit_rotinv.io.digests import compute_digest
from lit_rotinv.presets import PACKAGE_DIRECTORY

PACKAGES = ("lit_rotinv", "data_modules")
ENTRY_MODULE = "lit_rotinv.training.fit"
# Modules or packages of these names do not affect weights or scores.
PRESENTATION_NAMES = {"figures", "plotting", "progress_bar", "recording", "tracking"}


def compute_code_fingerprint(modules: Iterable[str | None], root: Path | None = None) -> str:
    """Return a digest of the code that `fit` and `modules` reach.

    Args:
        modules: The modules of the task, the data module and the architecture.
        root: The directory that holds the packages.
    """
    root = root or PACKAGE_DIRECTORY.parent
    sources: dict[str, str] = {}
    pending = [ENTRY_MODULE, *filter(None, modules)]
    while pending:
        name = pending.pop()
        parts = name.split(".")
        if name in sources or parts[0] not in PACKAGES or PRESENTATION_NAMES & set(parts):
            continue
        base = root.joinpath(*parts)
        path = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
        if path.is_file():
            sources[name], imports = _parse_module(path.read_bytes())
            pending += imports
    return compute_digest(*(sources[name] for name in sorted(sources)))


@cache
def _parse_module(source: bytes) -> tuple[str, list[str]]:
    """Return the source without comments and docstrings, and the names that it imports."""
    tree = ast.parse(source)
    return ast.unparse(_remove_docstrings(tree)), _list_imports(tree)


def _list_imports(tree: ast.Module) -> list[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def _remove_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            node.body = node.body[1:]
    return tree
