"""The import rules between packages, and the rule that every error and warning has a code."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ALLOWED_IMPORTS = {
    "runtime": set(),
    "models": {"runtime"},
    "trainer": {"models", "runtime"},
    "export": {"trainer", "models", "runtime"},
    "cli": {"export", "trainer", "models", "runtime"},
}
# Each package or module of the runtime imports only from earlier layers.
RUNTIME_LAYERS = [
    {"errors"},
    {"common", "results"},
    {"images"},
    {"datasets", "store"},
    {"backends", "scoring"},
    {"baselines"},
    {"learning"},
    {"classifier"},
    {"video"},
    {"camera", "footage"},
    {"diagnostics"},
    {"server"},
]
SOURCE_FILES = sorted(path for package in ALLOWED_IMPORTS for path in (ROOT / package).rglob("*.py"))


def list_imports(path):
    """Yield the dotted name, as a tuple without the `cil` prefix, of everything that a module imports."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.removeprefix("cil.").split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.removeprefix("cil.").split(".") if node.module else ()
            yield from ((*base, *module, alias.name) for alias in node.names)


def list_top_level_imports(package):
    return {name[0] for path in (ROOT / package).rglob("*.py") for name in list_imports(path)} - {package}


def list_runtime_imports(path):
    return {name[1] for name in list_imports(path) if name[0] == "runtime"}


def test_runtime_packages_import_only_from_lower_layers():
    layer_of = {name: index for index, layer in enumerate(RUNTIME_LAYERS) for name in layer}
    violations = []
    for path in set((ROOT / "runtime").rglob("*.py")) - {ROOT / "runtime/__init__.py"}:
        importer = path.relative_to(ROOT).with_suffix("").parts[1]
        imported = list_runtime_imports(path) - {importer}
        violations += [(path.name, name) for name in imported if layer_of[name] >= layer_of[importer]]
    assert not violations


def test_scoring_imports_no_storage_or_image_code():
    imported = {name for path in (ROOT / "runtime/scoring").glob("*.py") for name in list_runtime_imports(path)}
    assert imported <= {"scoring", "common", "errors", "results"}


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_top_level_packages_import_in_one_direction(package):
    imported = list_top_level_imports(package) & ALLOWED_IMPORTS.keys()
    assert imported <= ALLOWED_IMPORTS[package]
    assert package == "runtime" or "runtime" in imported


def test_runtime_imports_neither_torch_nor_pickle():
    assert not list_top_level_imports("runtime") & {"torch", "open_clip", "timm", "onnx", "pickle"}


def test_every_error_is_constructed_with_a_code():
    nodes = [(path, node) for path in SOURCE_FILES for node in ast.walk(ast.parse(path.read_text()))]
    classes = [node for _, node in nodes if isinstance(node, ast.ClassDef)]
    error_names = {"CilError"}
    for _ in range(3):  # the depth of the exception hierarchy
        error_names |= {node.name for node in classes if error_names & set(map(ast.unparse, node.bases))}
    # A class with its own constructor sets its own code.
    error_names -= {node.name for node in classes if any(getattr(f, "name", "") == "__init__" for f in node.body)}
    calls = [
        (path, node) for path, node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in error_names
    ]
    assert len(calls) > 100
    assert not [f"{path}:{call.lineno}" for path, call in calls if "code" not in {k.arg for k in call.keywords}]


def test_warnings_are_logged_only_with_a_code():
    pattern = re.compile(r"(log|logger|getLogger\(.*\))\.warning\(", re.IGNORECASE)
    assert [path.name for path in SOURCE_FILES if pattern.search(path.read_text())] == ["errors.py"]


def test_one_classification_crosses_at_most_ten_files(classifier, dataset_directory):
    image_path = dataset_directory / "apple/0.png"
    classifier.classify(image_path)
    file_names = set()
    sys.setprofile(lambda frame, event, _: file_names.add(frame.f_code.co_filename))
    try:
        classifier.classify(image_path)
    finally:
        sys.setprofile(None)
    crossed = sorted(name for name in file_names if Path(name).is_relative_to(ROOT / "runtime"))
    assert 0 < len(crossed) <= 10, crossed


@pytest.mark.parametrize("command", [["--help"], ["list", "{bundle}"], ["list", "{run}"]])
def test_lightweight_commands_import_no_large_library(command, bundle_directory, run_directory):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnxruntime', 'PIL', 'fastapi', 'numpy']));"
        "from cil.cli.main import main; main()"
    )
    arguments = [word.format(bundle=bundle_directory, run=run_directory) for word in command]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
