"""Rules for the tests themselves."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent


def imported_test_modules(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if any(part.startswith("test_") for part in name.split("."))]


def test_no_test_module_is_imported():
    """Shared helpers belong in tests/support or a conftest.py."""
    assert len(imported_test_modules("import a.test_b; from a import test_b; from .test_b import c")) == 3
    imports = {str(path): imported_test_modules(path.read_text()) for path in TESTS.rglob("*.py")}
    assert {path: names for path, names in imports.items() if names} == {}
