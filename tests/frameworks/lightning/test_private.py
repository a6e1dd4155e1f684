"""The check of Lightning's private names, and the changes to Lightning itself."""

import ast
import importlib
import importlib.util
import tomllib
from pathlib import Path

import pytest
import pytorch_lightning as pl
from processes import ROOT

from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.load_from_checkpoint import open_directories

PROJECTS = {"pytorch_lightning": "pytorch-lightning", "lightning.pytorch": "lightning"}
both_namespaces = pytest.mark.parametrize("package", PROJECTS)


@both_namespaces
def test_a_dropped_method_stops_the_import_and_names_the_version_to_install(monkeypatch, package):
    classes = importlib.util.find_spec(f"gan_zero.frameworks.lightning.{package.replace('.', '_')}")
    monkeypatch.delattr(importlib.import_module(package).callbacks.ModelCheckpoint, "_link_checkpoint")
    fix = f'Run `pip install "{PROJECTS[package]}>=2.6,<2.7"`'
    with pytest.raises(ImportError, match=rf"`{package}.callbacks.ModelCheckpoint._link_checkpoint`, which .* {fix}"):
        classes.loader.exec_module(importlib.util.module_from_spec(classes))
    private.check(next(other for other in PROJECTS if other != package))


def test_an_attribute_that_is_read_but_no_longer_set_is_noticed(monkeypatch):
    monkeypatch.setattr(pl.utilities.CombinedLoader, "__init__", lambda self: None)
    with pytest.raises(ImportError, match=r"CombinedLoader\._mode`"):
        private.check("pytorch_lightning")


@pytest.mark.parametrize("changed", [lambda self, trainer, filepath, why=None: None, lambda self, filepath: None])
def test_an_overridden_method_with_other_parameters_is_noticed(monkeypatch, changed):
    monkeypatch.setattr(pl.callbacks.ModelCheckpoint, "_remove_checkpoint", changed)
    with pytest.raises(ImportError, match=r"_remove_checkpoint`, which in .* takes .* and not \(trainer, filepath\)"):
        private.check("pytorch_lightning")


def test_a_dropped_class_is_noticed(monkeypatch):
    monkeypatch.delattr(pl.loops, "_FitLoop")
    with pytest.raises(ImportError, match="_FitLoop"):
        private.check("pytorch_lightning")


def test_every_private_name_in_the_file_is_checked():
    used = set()
    for node in ast.walk(ast.parse(Path(private.__file__).read_text())):
        used |= {getattr(node, field, None) for field in ("attr", "name", "arg", "value")}
    used = {name for name in used if isinstance(name, str) and name.isidentifier() and name.strip("_")}
    hidden = {name for name in used if name.startswith("_") and not name.endswith("__")}
    checked = {name for path, names in private.NAMES.items() for name in (path.rpartition(":")[2], *names)}
    assert hidden - checked == {"_alias", "_assigns"}


def test_the_version_to_install_is_the_one_that_the_package_requires():
    project = tomllib.loads((Path(ROOT) / "pyproject.toml").read_text())["project"]
    assert f"pytorch-lightning{private.TESTED}" in project["dependencies"]


@both_namespaces
def test_the_file_reader_is_wrapped_once(package):
    saving = importlib.import_module(f"{package}.core.saving")
    for _ in range(2):
        open_directories(package)
    assert saving.pl_load.args[0].__module__.endswith("utilities.cloud_io")
