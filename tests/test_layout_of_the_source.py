"""What docs/architecture.md promises of the source and the tests."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PARTS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imports(file):
    """What a file imports when it runs."""
    tree = ast.parse(file.read_text())
    only_types = [
        n for n in tree.body if isinstance(n, ast.If) and "TYPE_CHECKING" in ast.dump(n.test)
    ]
    skipped = {id(node) for block in only_types for line in block.body for node in ast.walk(line)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and id(node) not in skipped:
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_every_folder_is_listed_and_has_tests():
    folders = {path.parent.name for path in ROOT.glob("jaxinit/*/__init__.py")}
    assert folders == set(PARTS)
    assert {name.lstrip("_") for name in folders} == {
        p.parent.name for p in ROOT.glob("tests/*/test_*.py")
    }


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    for file in (ROOT / "jaxinit" / part).rglob("*.py"):
        for name in imports(file):
            library, inner, *_ = *name.split("."), ""
            assert library != "jaxinit" or inner in PARTS[PARTS.index(part) :], (file, name)
            assert library != "flax" or part == "_frameworks", (file, name)
            is_semi_public = library == "jax" and inner in (
                "extend",
                "core",
                "interpreters",
                "_src",
            )
            assert not is_semi_public or file.name == "compat.py", (file, name)


def test_no_test_module_imports_another():
    names = [name for file in ROOT.glob("tests/**/*.py") for name in imports(file)]
    assert not [name for name in names if name.startswith("tests.") and ".test_" in name]
