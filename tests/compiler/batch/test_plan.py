import argparse
import json
import os
from pathlib import Path

import onnx
import pytest
from batches import job_file, stock, tiny

from qc.compiler import InputError
from qc.compiler.batch import options
from qc.compiler.batch.api import run_batch
from qc.compiler.batch.plan import make_plan
from qc.compiler.cli import build_parser, main


def plan(text):
    return make_plan(job_file(text), {}, None).jobs


def outputs(jobs):
    return {job.name: Path(os.path.relpath(job.output)).as_posix() for job in jobs}


def test_globs_and_lists_make_a_matrix_with_distinct_files():
    Path("small.alls").touch()
    jobs = plan("""
        [defaults]
        output = "out/"
        dump-ir = "ir/{name}"
        [[job]]
        model = "*.onnx"
        script = ["plain.alls", "small.alls"]
        target = ["cpu"]
        seed = [1, 2]
    """)
    names = [f"{model}.{script}.seed{seed}" for model in "ab" for script in ("plain", "small") for seed in (1, 2)]
    assert outputs(jobs) == {name: f"out/{name}.q.onnx" for name in names}
    assert [job.paths["dump_ir"].name for job in jobs] == names


def test_options_reach_the_compile_command_as_written():
    (job,) = plan("""
        format_version = 1
        [defaults]
        strict = true
        calib = "calib.npy"
        timeout = "2m"
        [[job]]
        model = "a.onnx"
        calib = false
        end_node_names = ["-odd name", "y"]
        input_shape = { x = ["batch", 32] }
        opset = 17
        memory = "1.5GiB"
    """)
    parsed = build_parser().parse_args(["compile", *job.arguments()])
    assert (parsed.strict, parsed.calib, parsed.opset, parsed.output) == (True, None, 17, Path.cwd() / "a.q.onnx")
    assert (parsed.end_node_names, parsed.input_shape) == (["-odd name", "y"], [("x", ["batch", 32])])
    assert (job.limits.timeout, job.limits.memory) == (120, 1.5 * 2**30)


def test_a_new_option_of_compile_is_a_key_at_once(monkeypatch):
    parser = options._Parser()
    parser.add_argument("model")
    parser.add_argument("--plot-file", type=Path)
    parser.add_argument("--effort", nargs="?", type=float)
    parser.add_argument("--cache", action=argparse.BooleanOptionalAction)
    monkeypatch.setattr(options, "_parser", lambda: parser)
    options.compile_options.cache_clear()
    try:
        jobs = plan('[[job]]\nmodel = "a.onnx"\nplot_file = "{name}.svg"\neffort = [true, 2]\nno_cache = true')
        assert [job.arguments(Path.cwd())[2:] for job in jobs] == [
            ["--plot-file=a.effort.svg", "--effort", "--no-cache"],
            ["--plot-file=a.effort2.svg", "--effort=2", "--no-cache"],
        ]
        with pytest.raises(InputError, match=r"'b' would write one\.svg, and so would 'a'"):
            plan('[[job]]\nmodel = "*.onnx"\nplot_file = "one.svg"')
    finally:
        options.compile_options.cache_clear()


def test_paths_are_relative_to_the_file_and_may_follow_the_model():
    stock("zoo/x/model.onnx", "zoo/y/model.onnx", "odd [1].onnx")
    for name in ("x-model", "y-model"):
        Path(f"zoo/{name}.npz").touch()
    text = """
        [[job]]
        model = '..\\zoo\\**\\*.onnx'
        calib = "../zoo/{model}.npz"
        output = "out/"
        [[job]]
        model = "../odd [1].onnx"
    """
    made = make_plan(job_file(text, "ci/night.toml"), {}, None)
    assert outputs(made.jobs) == {
        "x-model": "ci/out/x-model.q.onnx",
        "y-model": "ci/out/y-model.q.onnx",
        "odd [1]": "odd [1].q.onnx",
    }
    assert (made.jobs[1].paths["calib"], made.results) == (
        Path.cwd() / "zoo/y-model.npz",
        Path.cwd() / "ci/night.results",
    )


@pytest.mark.parametrize(
    ("keys", "script", "use"),
    [
        ('target = "tensorrt"', "# device=cuda", "SHARED"),
        ('provider = "auto"', "device(", "PREFERRED"),
        ('provider = "cuda"', "", "REQUIRED"),
        ("", "post_quantization_optimization(finetune, policy=enabled, device=cuda)", "REQUIRED"),
        ('provider = "auto"\ngpu = false', "", "NONE"),
    ],
)
def test_a_job_needs_a_gpu_to_run_on_one_and_not_to_compile_for_one(keys, script, use):
    Path("a.alls").write_text(script)
    assert plan(f'[[job]]\nmodel = "a.onnx"\nscript = "a.alls"\n{keys}')[0].gpu.name == use


def test_names_stay_distinct():
    jobs = plan("""job = [
        { model = "a.onnx", output = "one/a.onnx" },
        { model = "a.onnx", output = "two/a.onnx" },
        { model = "*.onnx", name = "night", seed = [1, 2] },
    ]""")
    assert list(outputs(jobs))[:4] == ["one/a", "two/a", "night.a.seed1", "night.a.seed2"]


def test_a_folder_pairs_scripts_and_leaves_out_our_own_outputs():
    ours = tiny()
    ours.producer_name = "qc"
    onnx.save(ours, "renamed.onnx")
    for name in ("a.alls", "a.q.onnx", "._a.onnx"):
        Path(name).touch()
    jobs = make_plan(".", {}, None).jobs
    assert {job.name: job.paths.get("script") for job in jobs} == {"a": Path.cwd() / "a.alls", "b": None}
    assert list(outputs(plan('[[job]]\nmodel = "*"'))) == ["a", "b"]


def test_all_mistakes_come_together_before_any_work(capsys):
    job_file(
        '[defaults]\ntimeout = "soon"\n'
        '[[job]]\nmodel = "a.onnx"\nscrpt = "plain.alls"\ntarget = "tpu"\n'
        '[[job]]\nmodel = "a.onnx"\n'
        '[[job]]\nmodel = "none/*.onnx"\nscript = "plane.alls"\nmemory = 4\n'
        '[[job]]\nmodel = "b.onnx"\noutput = "a.onnx"\nstrict = "yes"\n'
        '[[job]]\nname = "x"\n'
    )
    before = set(Path().iterdir())
    assert main(["batch", "jobs.toml"]) == 2
    said = capsys.readouterr().err
    for expected in (
        "jobs.toml:2:1: error: timeout: expected a time",
        "jobs.toml:5:1: error: a job has no option 'scrpt'",
        "jobs.toml:6:1: error: target: invalid choice: 'tpu'",
        "jobs.toml:7:3: error: 'a' would write a.q.onnx, and so would 'a' at jobs.toml:3:3",
        "jobs.toml:10:1: error: model: 'none/*.onnx' matches no model",
        "did you mean 'plain.alls'?",
        "jobs.toml:12:1: error: memory: expected a size with its unit",
        "'b' would write a.onnx, which is an input of 'a'",
        "jobs.toml:16:1: error: strict: expected true or false",
        "jobs.toml:17:3: error: the job has no model",
        "10 mistakes",
    ):
        assert expected in said
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"there is no \[\[job\]\]"),
        ("format_version = 2", "format_version 1, not 2"),
        ('[[jobs]]\nmodel = "a.onnx"', "did you mean 'job'"),
        ("[[job]]\nmodel = “a.onnx”", "straight quotes"),
        ('[[job]]\nmodel = "zoo\\net.onnx"', "forward slashes"),
        ('[[job]]\nmodel = "zoo\\model.onnx"', "forward slashes"),
        ('[[job]]\nmodel = ["a.onnx"', "not TOML"),
        ("[[job]]\nmodel = " + "[" * 5000, "nested too deeply"),
        ("[[job]]\nmodel = { a = 1 }", "not a table"),
        ('[[job]]\nmodel = "a.onnx"\nscript = []', "the list is empty"),
        ('[[job]]\nmodel = "a.onnx"\noutput = "{modle}.onnx"', "did you mean 'model'"),
        ('[[job]]\nmodel = "a.onnx"\noutput = "x.json"', "its report does"),
        ('[[job]]\nmodel = "a.onnx"\noutput = "b.onnx/x.onnx"', "cannot write there"),
        ('[[job]]\nmodel = "a.onnx"\nhtml = "b.onnx/x.html"', "cannot write there"),
        ('[[job]]\nmodel = "a.onnx"\ndump_ir = "b.onnx"', "cannot write there"),
        ('[[job]]\nmodel = "a.onnx"\nhtml = "pages/"', "'pages/' is a folder"),
        ('[[job]]\nmodel = "a.onnx"\nscript = "*.alls"', "only model takes a glob"),
        ('[[job]]\nmodel = "a.onnx"\nprovider = "cuda"\ngpu = false', "false hides the GPU"),
        ('[[job]]\nmodel = "a.onnx"\noutput = "jobs.results/summary.onnx"', "the batch's summary"),
        ('job = [{model = "a.onnx", name = "n"}, {model = "b.onnx", name = "n"}]', "the name 'n' is taken"),
        (f'[[job]]\nmodel = "a.onnx"\nseed = {list(range(999))}\nopset = {list(range(999))}', "limited to 10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_job_files(text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_job_files_as_windows_saves_them(encoding):
    Path("jobs.toml").write_bytes('[[job]]\r\nmodel = "a.onnx"\r\nname = "café"\r\n'.encode(encoding))
    assert outputs(make_plan("jobs.toml", {}, None).jobs) == {"café": "a.q.onnx"}


def test_a_dry_run_shows_the_plan_and_writes_nothing(capsys):
    job_file('[[job]]\nmodel = "a.onnx"\nscript = "plain.alls"\noutput = "out/"')
    before = set(Path().rglob("*"))
    assert main(["batch", "jobs.toml", "--dry-run"]) == 0
    assert "a: planned (not made yet)\n  a.onnx + plain.alls -> out/a.q.onnx" in capsys.readouterr().out
    assert main(["batch", ".", "--dry-run", "--json"]) == 0
    assert [job["name"] for job in json.loads(capsys.readouterr().out)["jobs"]] == ["a", "b"]
    assert run_batch([{"model": Path("b.onnx")}], dry_run=True).jobs[0].output == str(Path.cwd() / "b.q.onnx")
    assert set(Path().rglob("*")) == before
