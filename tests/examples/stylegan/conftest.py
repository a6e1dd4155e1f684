"""Makes the example importable, and keeps its cache out of the user's."""

import importlib
import os
import sys
from unittest import mock

import pytest
from processes import ROOT

sys.path.insert(0, str(ROOT / "examples" / "stylegan"))


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device on which the Triton kernels run: a GPU, or else the CPU through Triton's interpreter."""
    import torch
    from stylegan2.hardware import tf32

    pytest.importorskip("triton")
    if request.param == "cuda":
        with tf32(False):
            yield "cuda"
        return
    if torch.cuda.is_available():
        pytest.skip("the kernels are tested on the GPU")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        importlib.import_module("stylegan2.ops.kernels")
        yield "cpu"
