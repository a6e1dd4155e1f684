"""The versions of torch and DeepSpeed that gan_zero admits, and the check of their private names at start-up."""

import functools
import importlib.util
import tomllib

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from packaging.version import Version
from processes import ROOT

from gan_zero import torch_private
from gan_zero.signatures import describe_change
from gan_zero.zero.deepspeed import version

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pinned(file, name):
    lines = (line for line in (ROOT / "requirements" / file).read_text().splitlines() if line.startswith(f"{name}=="))
    (specifier,) = Requirement(next(lines)).specifier
    return Version(specifier.version)


@pytest.mark.parametrize(("name", "admitted"), [("torch", torch_private.VERSIONS), ("deepspeed", version.VERSIONS)])
def test_the_admitted_versions_end_with_those_that_ci_tests(name, admitted):
    oldest, newest = pinned("oldest.txt", name), pinned("newest.txt", name)
    assert f"{name}{admitted}" in PROJECT["dependencies"]
    lowest, above = (Version(bound.lstrip("<>=")) for bound in admitted.split(","))
    assert lowest == oldest and above == Version(f"{newest.major}.{newest.minor + 1}")


def test_patch_releases_of_deepspeed_are_admitted():
    for admitted in ("0.20.3", "0.20.4", "0.20.11+ab12cd"):
        version.check_version(admitted)
    for refused in ("0.20.2", "0.21.0"):
        with pytest.raises(RuntimeError, match=f"DeepSpeed {refused}.*pip install"):
            version.check_version(refused)


def test_a_patch_release_of_deepspeed_with_other_private_methods_is_refused():
    class Engine:
        def _broadcast_model(self, group=None): ...

    fix = f"pip install .* deepspeed=={pinned('newest.txt', 'deepspeed')}"
    with pytest.raises(RuntimeError, match=rf"`Engine._broadcast_model` takes \(group\) and not \(\).*{fix}"):
        version.require_methods(Engine, _broadcast_model="")
    with pytest.raises(RuntimeError, match=f"`Engine._check_for_duplicates` is gone.*{fix}"):
        version.require_methods(Engine, _check_for_duplicates=None)


def import_again():
    spec = importlib.util.find_spec("gan_zero.torch_private")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_a_private_name_that_torch_has_dropped_names_the_version_to_install(monkeypatch):
    monkeypatch.delattr(dist, "_broadcast_coalesced")
    with pytest.raises(ImportError, match=r'_broadcast_coalesced`, which torch .* lacks. Run `pip install "torch>='):
        import_again()


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [
        (dist.distributed_c10d, "_get_split_source", lambda pg, requested_backend, device: None),
        (dist.distributed_c10d, "_process_group_name", lambda ranks: None),
        (dist, "_broadcast_coalesced", lambda process_group, tensors, src, buffer_size: None),
        (torch._C._autograd, "_top_saved_tensors_default_hooks", torch._C._autograd._pop_saved_tensors_default_hooks),
        (torch.optim.Optimizer, torch_private._CAST_ON_LOADING, lambda param, value, param_id, param_groups: None),
    ],
)
def test_a_private_function_with_other_parameters_stops_the_import(monkeypatch, owner, name, changed):
    monkeypatch.setattr(owner, name, changed)
    with pytest.raises(ImportError, match=rf"{name}`, which in torch \S+ takes \(.*\) and not \(.*\). Run `pip"):
        import_again()


def test_a_new_optional_parameter_matters_only_to_an_override():
    def function(self, path, force=False): ...

    assert describe_change(function, "path, ...") is None
    assert describe_change(function, "path") == "takes (path, force) and not (path)"
    assert describe_change(functools.wraps(function)(lambda *args: None), "path") is not None
    assert describe_change(lambda *args, **kwargs: None, "path") is None
