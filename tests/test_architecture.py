"""The direction of imports, the absence of circles, and the import paths of released versions."""

import graphlib
import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import grimp
import pytest
import torch
from processes import ROOT, run_python

import gan_zero
from gan_zero import _moved


def test_the_contracts_of_pyproject_hold():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_files_form_no_circle():
    """`gan_zero` itself names the public classes for type checkers, and imports none until it is asked for one."""
    graph = grimp.build_graph("gan_zero", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"gan_zero"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


@pytest.mark.parametrize(("old", "name"), [(old, name) for old, names in _moved.MOVED.items() for name in names])
def test_a_pickle_may_name_an_import_path_of_a_release(old, name):
    found = pickle.loads(f"cgan_zero.{old}\n{name}\n.".encode())
    assert found.__name__ == name and found is getattr(importlib.import_module(found.__module__), name)
    if name in gan_zero.__all__:
        assert found is getattr(importlib.import_module("gan_zero.lightning" if "unified" in old else "gan_zero"), name)


def test_the_objects_that_release_0_1_pickled_into_a_checkpoint_work():
    extra = gan_zero.load_metadata(ROOT / "tests/checkpoint/format-1-pickles", weights_only=False)["extra"]
    assert extra["copy"](torch.ones(2)).item() == 5
    assert [len(extra["schedule"].due(iteration)) for iteration in range(3)] == [1, 0, 1]
    assert extra["report"].bytes(kind="weights", place="host") == [12] and "stage 3" in str(extra["report"])
    assert extra["ema"].state_key == "EMA(generator)" and extra["ema"].state_dict() == {"iterations": 0, "step": 0}
    packages = gan_zero, importlib.import_module("gan_zero.lightning")
    assert set(extra["names"]) <= {getattr(package, name) for package in packages for name in package.__all__}


def test_an_old_path_works_as_the_first_import_of_a_program():
    program = "import gan_zero.ranks, gan_zero.zero.usage; from gan_zero.ranks import CollectiveError"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_every_other_name_imports_without_accelerate(tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, pytest\n"
        "sys.modules['accelerate'] = None\n"
        "from gan_zero import *\n"
        "assert FabricStrategy(stage=1) and 'Accelerator' not in dir()\n"
        "with pytest.raises(ImportError, match='pip install accelerate`'):\n"
        "    from gan_zero import Accelerator\n"
    )
    run_python("program.py", cwd=tmp_path)
