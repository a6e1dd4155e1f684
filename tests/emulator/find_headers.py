"""Print this Python's include folders for CUDA, NCCL and `crt/`, one to a line, without importing torch."""

import importlib.util
import runpy
import sys
from pathlib import Path

FIX = "Install torch's default Linux build, which has CUDA 13 and needs no GPU: `pip install torch` in a new venv."


def folder_with(package: str, header: str) -> Path:
    """The folder from which `#include <header>` finds the copy in `package`."""
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or []:
        for folder in [*sorted(Path(root).glob("*/include")), Path(root, "backends/nvidia/include")]:
            if (folder / header).exists():
                return folder
    sys.exit(f"emulator: {sys.executable} has no {header} in its `{package}` package.\n{FIX}")


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"emulator: {sys.executable} has no torch.\n{FIX}")
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if not (build["cuda"] or "").startswith("13."):
        kind = f"for CUDA {build['cuda']}" if build["cuda"] else "CPU-only"
        sys.exit(f"emulator: torch {build['__version__']} in {sys.executable} is {kind}.\n{FIX}")
    print(folder_with("nvidia", "cuda_runtime_api.h"))
    print(folder_with("nvidia", "nccl.h"))
    # The runtime's wheel leaves out the compiler's headers, which it includes. Triton comes with torch and has them.
    print(folder_with("triton", "crt/host_defines.h"))


if __name__ == "__main__":
    main()
