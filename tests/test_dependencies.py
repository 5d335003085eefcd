"""pyproject.toml declares the packages that the source imports, and no others."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = (ROOT / "lookup", ROOT / "server" / "lookup_server")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
COMES_WITH_TORCH = {"triton"}  # Torch's CUDA build installs the one version that it works with.
IMPORTED_AS = {"pillow": "PIL", "pyyaml": "yaml"}


def module_names(requirements):
    names = {re.match(r"[\w.-]+", each)[0].lower().replace("-", "_") for each in requirements}
    return {IMPORTED_AS.get(name, name) for name in names}


def third_party_imports():
    """Those inside functions too."""
    modules = set()
    for file in (file for package in PACKAGES for file in package.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    top_level = {module.partition(".")[0] for module in modules}
    return top_level - sys.stdlib_module_names - {package.name for package in PACKAGES}


def test_the_imports_are_the_declared_dependencies():
    declared = module_names(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["chart"])
    assert third_party_imports() - COMES_WITH_TORCH == declared


def test_the_dev_extra_includes_the_chart_extra():
    extras = PROJECT["optional-dependencies"]
    assert set(extras["chart"]) <= set(extras["dev"])


def test_every_dependency_has_a_tested_version():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    assert module_names(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]) <= module_names(pins)
