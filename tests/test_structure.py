"""The shape of the source, as CONTRIBUTING.md states it. import-linter holds the borders between the packages."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_MODULES = 15
# Training scripts with one fault each. They are the tests' data, and nothing imports them.
CASES = ROOT / "tests" / "faults"


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text()) for path in sorted((ROOT / "distobs").rglob("*.py"))}


def nodes(kind):
    return [(module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def imported_by(node):
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names}
    submodules = [f"{node.module}.{alias.name}" for alias in node.names]
    return {name if name in TREES else node.module for name in submodules}


def test_no_folder_is_a_heap():
    modules = [path for folder in ("distobs", "tests", "benchmarks") for path in (ROOT / folder).rglob("[!_]*.py")]
    sizes = Counter(path.parent for path in modules if not path.is_relative_to(CASES))
    assert {folder: size for folder, size in sizes.items() if size > MOST_MODULES} == {}


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for the type checker count too."""
    imports = defaultdict(set)
    for module, node in nodes((ast.Import, ast.ImportFrom)):
        imports[module] |= imported_by(node) - {module}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("distobs.protocol.wire") < order.index("distobs.agent.node")


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_each_module_and_each_class_with_state_has_a_docstring():
    bare = [module for module, tree in TREES.items() if not ast.get_docstring(tree)]
    for module, node in nodes(ast.ClassDef):
        has_state = any(isinstance(each, ast.FunctionDef) and each.name == "__init__" for each in node.body)
        if has_state and not ast.get_docstring(node):
            bare.append(f"{module}.{node.name}")
    assert bare == []


def test_a_line_has_one_assignment():
    dense = [
        f"{module}:{node.lineno}"
        for module, node in nodes(ast.Assign)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    ]
    assert dense == []
