"""The manual's examples run, and so does the package once it is installed somewhere else."""

import os
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import QUICK, ROOT, format_flags, make_capital_pairs, run_program, write_pairs

from postnorm import Translator

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(page, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "my-model")
    write_pairs(tmp_path / "pairs.tsv", make_capital_pairs(60))
    (tmp_path / "input.txt").write_text("face\n")
    namespace = {}
    for block in find_code_blocks(page, "python"):
        if "onnx" in block:
            pytest.importorskip("onnxruntime", reason="onnxruntime has no build for this Python")
        exec(block, namespace)
        printed = capsys.readouterr().out
        for expected in re.findall(r"^print\(.*\)  # (.*)$", block, re.MULTILINE):
            assert expected in printed


def test_the_readmes_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "pairs.tsv", make_capital_pairs(60))
    write_pairs(tmp_path / "test.tsv", make_capital_pairs(5, seed=1))
    (tmp_path / "input.txt").write_text("face\n")
    lines = [
        shlex.split(line, comments=True) for block in find_code_blocks(PAGES[0], "sh") for line in block.splitlines()
    ]
    commands = [words[1:] for words in lines if words[:1] == ["postnorm"]]
    assert [words[0] for words in commands] == ["train", "translate", "evaluate", "inspect"]
    for words in commands:
        code, _, err = command(*words, *(format_flags(QUICK) if words[0] == "train" else []))
        assert code == 0, err


def parse_accuracy(output):
    return float(re.search(r"noise-free targets: ([\d.]+)%", output)[1])


def test_the_demo_learns_the_task_and_leaves_an_earlier_model_alone(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "postnorm-demo").mkdir()
    (tmp_path / "postnorm-demo/config.json").touch()
    code, out, _ = command("demo")
    assert code == 0
    assert parse_accuracy(out) >= 99.5
    assert "90.4%" in out
    for name in ("postnorm-demo-2/curves.png", "postnorm-demo-2/inspect.html"):
        assert name in out
        assert (tmp_path / name).exists()

    alignment = Translator.from_pretrained("postnorm-demo-2").align("kju: ei zi: el bi: em")
    assert (alignment.target, alignment.links) == (list("qazlbm"), [(index, index) for index in range(6)])


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    directories = [Path(path) for path, _, names in os.walk(ROOT / "src", followlinks=True) if "__init__.py" in names]
    assert sorted(listed) == sorted(".".join(path.relative_to(ROOT / "src").parts) for path in directories)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_resolve(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(origin, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    if origin == "wheel":  # built from the sdist, so this covers both
        run_program(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run_program("git", *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    run_program(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    shutil.rmtree(copy)

    # The dependencies come from this environment. -S keeps its editable postnorm out.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}}
    assert parse_accuracy(run_program(sys.executable, "-S", site / "bin/postnorm", "demo", **options)) >= 99.5
