import re
import shutil
import sys
import zipfile

import pytest
from cluster_processes import run
from processes import ROOT, python_path

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, built from a copy so as to leave no litter, and installed without the network."""
    folder = tmp_path_factory.mktemp("packaging")
    shutil.copytree(ROOT / "gan_zero", folder / "source/gan_zero", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")]:
        shutil.copy(path, folder / "source")
    pip, offline = [sys.executable, "-m", "pip", "--disable-pip-version-check"], ["--no-deps", "--no-index"]
    run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, folder / "source"], folder / "log")
    (wheel,) = folder.glob("*.whl")
    run([*pip, "install", *offline, "--target", folder / "site", wheel], folder / "log")
    return wheel, folder / "site"


def test_the_wheel_holds_the_whole_package_and_nothing_else(installed):
    names = {name for name in zipfile.ZipFile(installed[0]).namelist() if ".dist-info/" not in name}
    source = installed[0].parent / "source"
    assert names == {path.relative_to(source).as_posix() for path in source.glob("gan_zero/**/*") if path.is_file()}


def test_the_wheel_trains_the_readmes_gan_outside_the_checkout(installed, tmp_path):
    block = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "train.py").write_text(f"{block[1]}\nimport gan_zero\nprint('from', gan_zero.__file__)\n")
    output = run([sys.executable, "train.py"], tmp_path / "log", cwd=tmp_path, PYTHONPATH=python_path(installed[1]))
    assert f"from {installed[1]}" in output
    assert "`Trainer.fit` stopped" in output


def test_a_git_url_installs_the_same_files(installed, tmp_path):
    source = shutil.copytree(
        installed[0].parent / "source", tmp_path / "source", ignore=shutil.ignore_patterns("build")
    )
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        run([*git, *arguments], tmp_path / "log")
    options = ["--disable-pip-version-check", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    run(
        [sys.executable, "-m", "pip", "install", *options, tmp_path / "site", f"git+{source.as_uri()}"],
        tmp_path / "log",
    )

    def files(site):
        return {path.relative_to(site): path.read_bytes() for path in site.glob("gan_zero/**/*.py")}

    assert files(tmp_path / "site") == files(installed[1]) != {}
    command = [sys.executable, tmp_path / "site/bin/gan-zero", "--version"]
    version = run(command, tmp_path / "log", cwd=tmp_path, PYTHONPATH=python_path(tmp_path / "site"))
    assert version == f"gan-zero {installed[0].name.split('-')[1]}\n"


def test_help_imports_neither_torch_nor_lightning(installed, tmp_path):
    command = [sys.executable, "-X", "importtime", installed[1] / "bin/gan-zero", "--help"]
    output = run(command, tmp_path / "log", cwd=tmp_path, PYTHONPATH=python_path(installed[1]))
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert "gan_zero" in imported and "plan" in output
    assert not imported & {"torch", "numpy", "deepspeed", "lightning", "pytorch_lightning", "matplotlib"}
