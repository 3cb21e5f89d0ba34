"""Each extra works when it is the only one installed. Installing takes minutes, so other packages are hidden."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
USER_EXTRAS = sorted(EXTRAS.keys() - {"benchmark", "test"})


def resolve_distributions(requirements):
    """Return the names of the distributions that pip would install for these requirements."""
    visited = set()
    pending = [(requirement, "") for requirement in requirements]
    while pending:
        text, parent_extra = pending.pop()
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += [(dependency, extra) for dependency in metadata.requires(name) or ()]
    return {name for name, _ in visited}


def iter_imported_packages():
    for path in (ROOT / "poiformer").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    requirements = [*PROJECT["dependencies"], *(text for extra in USER_EXTRAS for text in EXTRAS[extra])]
    declared = {canonicalize_name(Requirement(text).name) for text in requirements}
    providers = metadata.packages_distributions()
    imported = set(iter_imported_packages()) - sys.stdlib_module_names - {"poiformer"}
    assert "numpy" in imported
    assert [name for name in imported if declared.isdisjoint(map(canonicalize_name, providers.get(name, ())))] == []


@pytest.mark.parametrize("extra", ["none", *USER_EXTRAS])
def test_extra_works_without_other_extras(extra, tmp_path):
    distributions = resolve_distributions([*PROJECT["dependencies"], *EXTRAS.get(extra, ())])
    command = [sys.executable, "-m", "tests.extras_check", extra, tmp_path, *distributions]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
