"""The manual stays true: its programs run, its links lead somewhere, and the files and tests that it cites exist."""

import ast
import os
import re
import runpy
import sys

import pytest
from processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        )
    ]


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_programs_run(ranks, code, tmp_path):
    (script := tmp_path / "program.py").write_text(code)
    if re.search(r"devices=[2-9]", code):  # It starts its own ranks.
        run_python(script, cwd=tmp_path)
    else:
        ranks(1).run(lambda: (os.chdir(tmp_path), bool(runpy.run_path(str(script), run_name="__main__"))))


@pytest.mark.parametrize("block", blocks("console"))
def test_commands_print_what_is_shown(block, capsys, monkeypatch):
    from gan_zero.cli import main

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command, _, shown = block.partition("\n")
    assert main(command.removeprefix("$ gan-zero ").split()) == 0
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("code", blocks("py"))
def test_fragments_use_public_names(code):
    import gan_zero

    nodes = list(ast.walk(ast.parse(code)))
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == "gan_zero"}
    used |= {a.name for n in nodes if isinstance(n, ast.ImportFrom) and n.module == "gan_zero" for a in n.names}
    assert used <= set(gan_zero.__all__)


@pytest.mark.parametrize("page", [*PAGES, CONTRIBUTING], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, CONTRIBUTING], ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:gan_zero|tests|docs|examples|benchmarks)/[\w./-]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_diagram_of_a_gradient_names_files_of_the_package():
    (diagram,) = re.findall(r"^```text\n(.*?)^```", (ROOT / "docs/internals.md").read_text(), re.DOTALL | re.MULTILINE)
    paths = re.findall(r"[\w/]+\.py", diagram)
    assert paths and [path for path in paths if not (ROOT / "gan_zero" / path).exists()] == []


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_interface_page_has_every_public_name():
    import gan_zero

    text = (ROOT / "docs/interface.md").read_text()
    assert [name for name in gan_zero.__all__ if f"`{name}" not in text] == []


def test_every_idiom_has_a_test_at_every_stage():
    section = (ROOT / "docs/limits.md").read_text().split("\n## What works at which stage\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| [^*|-].*\| (.*) \|$", section, re.MULTILINE)
    at_every_stage = {
        f"`{node.name}`"
        for folder in ("zero", "recomputation")
        for path in (ROOT / "tests" / folder).glob("test_*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and "every_stage" in map(ast.unparse, node.decorator_list)
    }
    assert len(rows) > 30
    assert set(rows) - at_every_stage == {"Test"}
