"""Every module in benchmarks/ imports, and every script prints its help."""

import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
MODULE_NAMES = sorted(path.stem for path in BENCHMARK_DIRECTORY.glob("*.py"))
HELPER_NAMES = ("belt", "common", "peers", "weather")


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    """Make the benchmark modules importable, and unload them afterwards, because their names are generic."""
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    yield
    for name in MODULE_NAMES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", HELPER_NAMES)
def test_a_helper_module_imports(name):
    assert runpy.run_module(name)["__doc__"]


@pytest.mark.parametrize("name", [name for name in MODULE_NAMES if name not in HELPER_NAMES])
def test_a_script_prints_its_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module(name, run_name="__main__")
    assert exit_info.value.code == 0
    assert capsys.readouterr().out.startswith("usage:")
