"""Run the GPU tests and benchmarks, in parts that each end within eight minutes, the most telling first.

It leaves summary.txt and results.tar.gz in --out, and brings both up to date after each part. Parts from earlier calls
are kept. A part that fails does not stop the others, but the exit status is then 1.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 450
_LAST_WORDS_SECONDS = 20
_PEERS = "ganzero-0 ganzero-1 ganzero-2 ganzero-3 strategy-2 lightning-ddp two-engines-2 two-engines-3"
_PEERS += " fsdp2 fsdp2-by-4 fsdp2-whole"
_COMPARE = "benchmarks/compare.py --device cuda --rounds 1 --blocks 5 --timeout 90 --budget 360 --out {folder}"
_TESTS = f"-m pytest -v -rfEs -m gpu -n {min((os.cpu_count() or 1) // 3 + 1, 6)}"
_TINY_STYLEGAN = "--cfg benchmarks/rehearsal.yaml --resolution 8 --batch 4 --warm-up 0 --cycles 1 --workers 0"
_TINY_PENALTY = "--models transformer --contenders fsdp2 3 --batch 1 --rounds 1 --timeout 300"


class Part(NamedTuple):
    command: str  # Python's arguments.
    rehearsal: str  # What to add to them for a tiny run.
    shown: int = 12  # Lines from the end of its output that go into the summary.


PARTS = {
    "check": Part("-m gan_zero.cli check {folder}", "", 20),
    "tests": Part(f"{_TESTS} --dist loadfile --ignore tests/examples", "-k test_a_default_device"),
    "stylegan-tests": Part(f"{_TESTS} --dist load --maxschedchunk 1 tests/examples", "-k check_at_the_start"),
    "stylegan-256": Part("benchmarks/stylegan.py", _TINY_STYLEGAN),
    "stylegan-32": Part("benchmarks/stylegan.py --cfg stylegan2 --resolution 32 --batch 64", _TINY_STYLEGAN),
    "stylegan-ada": Part("benchmarks/stylegan.py --ada", _TINY_STYLEGAN),
    "compare-small": Part(f"{_COMPARE} --models small --contenders {_PEERS}", "--models tiny --blocks 1", 40),
    "compare-large": Part(f"{_COMPARE} --models large --contenders {_PEERS}", "--models tiny --blocks 1", 40),
    "penalty": Part("benchmarks/penalty.py --device cuda --ranks 1 --batch 64 --timeout 60", _TINY_PENALTY, 20),
    "checkpoint": Part("benchmarks/checkpoint.py --cuda --ranks 1 --millions 50 --rounds 1", "--millions 1"),
}


def run(name: str, folder: Path, rehearse: bool) -> bool:
    """Leaves the part's log and its lines for the summary in `folder`."""
    part, began = PARTS[name], time.monotonic()
    words = f"{part.command} {part.rehearsal if rehearse else ''}".split()
    command = [sys.executable, "-u", *(word.format(folder=folder) for word in words)]
    with (folder / "log.txt").open("w") as log:
        options = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            verdict = "failed" if process.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
            os.killpg(process.pid, signal.SIGINT)  # So that pytest prints the failures that it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_WORDS_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    heading = f"== {name}{' (rehearsal)' if rehearse else ''}: {verdict} after {time.monotonic() - began:.0f} s"
    lines = (folder / "log.txt").read_text(errors="replace").splitlines()[-part.shown :]
    summary = "\n".join([f"{heading}, on {torch.cuda.get_device_name()}", *lines, "", ""])
    (folder / "summary.txt").write_text(summary)
    print(summary, end="", flush=True)
    return verdict == "passed"


def publish(results: Path, out: Path) -> None:
    folders = [results / name for name in PARTS if (results / name).exists()]
    (out / "summary.txt").write_text("".join((folder / "summary.txt").read_text() for folder in folders))
    with tarfile.open(out / "results.tar.gz", "w:gz") as archive:
        for folder in folders:
            archive.add(folder, folder.name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"all by default: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="(runs/gpu)")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, as for emulated GPUs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; use any of {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error(f"{sys.executable} sees no GPU; `make gpu-rehearsal` runs every part on emulated ones")
    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = True
    with tempfile.TemporaryDirectory(prefix="gpu-results-") as results:
        if (earlier := arguments.out / "results.tar.gz").exists():
            with tarfile.open(earlier) as archive:
                archive.extractall(results, filter="data")
        for name in arguments.parts or PARTS:
            (folder := Path(results, name)).mkdir(exist_ok=True)
            passed &= run(name, folder, arguments.rehearse)
            publish(Path(results), arguments.out)
    print(f"Wrote summary.txt and results.tar.gz in {arguments.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
