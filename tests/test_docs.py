"""The manual against the product: links, command lines, scripts, job files and Python."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from promises import promised

from graphs import cnn, normal
from qc.compiler import check_script, run_batch
from qc.compiler.cli import parse
from qc.compiler.script.table import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
READY = sorted(ROOT.glob("model_scripts/*.alls"))
_FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
_STATEMENT = re.compile(rf"(\w+ = )?({'|'.join(name for name, _ in COMMANDS)})\(")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, *languages):
    return [textwrap.dedent(code) for kind, code in _FENCE.findall(page.read_text("utf-8")) if kind in languages]


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    return {
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def links(page):
    found = re.findall(r'\]\(([^)\s]+)\)|src="([^"]+)"', prose(page))
    return [link or source for link, source in found if "://" not in link]


@each_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links(ROOT / "README.md"))


@each_page
def test_files_of_the_project_that_are_named_exist(page):
    folders = "benchmarks|compiler|examples|ir|model_scripts|passes|runtime|tests"
    for name in re.findall(rf"(?<![\w/.])(?:{folders})/[\w/]+\.\w+", page.read_text("utf-8")):
        assert (ROOT / name).exists(), name


def test_command_lines_parse():
    shell = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", "")
    comments = "".join(script.read_text("utf-8") for script in READY)
    lines = re.findall(r"(?m)^[# ]*(?:\w+=\S+ +)*qc (.*)", shell + comments)
    assert len(lines) > 25
    for line in lines:
        assert callable(parse(shlex.split(line, comments=True)).command), line


@each_page
def test_commands_and_flags_in_the_text_exist(page):
    offered = promised()
    for command, rest in re.findall(r"`qc ([a-z]+)([^`]*)`", prose(page)):
        flags = {re.match(r"[\w-]*", word)[0] for word in offered.get(f"qc {command}", ())}
        assert flags and set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)) <= flags, f"qc {command}{rest}"


def test_scripts_pass_the_check(lab):
    scripts = [code for page in PAGES for code in blocks(page, "python", "text") if _STATEMENT.match(code)]
    inline = [code for page in PAGES for code in re.findall(r"`([^`]+\))`", prose(page)) if _STATEMENT.match(code)]
    # The others are sketches, such as `target(...)` and `require(min_snr=)`.
    scripts += [code for code in inline if "=" in code and not re.search(r"=\)|\.\.\.", code)]
    config = next(code for code in blocks(ROOT / "docs" / "scripts.md", "json"))
    (lab.folder / "nms_config.json").write_text(config)
    assert len(scripts) > 10
    for script in scripts:
        assert check_script(lab.script(script)) == [], script


def test_each_job_of_the_job_file_can_be_compiled(lab):
    (job_file,) = blocks(ROOT / "docs" / "batch.md", "toml")
    (lab.folder / "jobs.toml").write_text(job_file)
    for folder in ("models", "samples"):
        (lab.folder / folder).mkdir()
    for name in ("models/resnet.onnx", "yolox.onnx"):
        onnx.save(cnn(), lab.folder / name)
    np.savez(lab.folder / "samples" / "resnet.npz", x=normal(4, 3, 8, 8))
    shutil.copytree(ROOT / "model_scripts", lab.folder, dirs_exist_ok=True)
    jobs = run_batch(lab.folder / "jobs.toml", dry_run=True).jobs
    assert Path(jobs[0].output).relative_to(lab.folder).as_posix() == "out/resnet.quick.cpu.q.onnx"
    for job in jobs[:-1]:
        text = Path(job.script).read_text("utf-8") + f"target({job.name.rpartition('.')[2]})"
        assert check_script(lab.script(text)) == [], job.name


def test_the_python_of_the_usage_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for code in reversed(blocks(ROOT / "docs" / "usage.md", "python")):  # The first reads what the last writes.
        exec(code, {})
    assert "(360, 10)" in capsys.readouterr().out
