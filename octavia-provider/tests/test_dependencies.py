"""The package installs nothing beside itself, so it must do with what Octavia brings."""

import ast
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = Path(__file__).resolve().parent.parent


def brought_by(name: str) -> set[str]:
    found: set[str] = set()
    waiting = [name]
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def imports(file: Path) -> Iterator[str]:
    """Those at the top. One inside a function is for a setting that says what it needs."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and node.level == 0:
            yield node.module


def test_pip_is_asked_for_nothing_else() -> None:
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == [] and "optional-dependencies" not in project


def test_every_import_comes_with_octavia() -> None:
    files = (PROJECT / "octavia_haproxy_ns").rglob("*.py")
    used = {name.partition(".")[0] for file in files for name in imports(file)} - sys.stdlib_module_names
    brought = brought_by("octavia")
    available = {file.parts[0].removesuffix(".py") for name in brought for file in metadata.files(name) or []}
    assert "cryptography" in used
    assert used - available == set()
