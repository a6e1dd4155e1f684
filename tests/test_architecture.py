"""The direction of imports, the absence of circles, and optional packages."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest
from processes import ROOT, run_python


def test_the_contracts_of_pyproject_hold():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_files_form_no_circle():
    """`gan_zero` itself names the public classes for type checkers, and imports none until it is asked for one."""
    graph = grimp.build_graph("gan_zero", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"gan_zero"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


@pytest.mark.slow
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
