"""Compile a model, or check a script: what `qc compile` and `qc check` do."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from qc.compiler import pipeline
from qc.compiler.data import calibration_samples
from qc.compiler.extras import Compiled, Extras, before_clipping, write_extras
from qc.compiler.frontend.load import LoadOptions, load
from qc.compiler.recipe import Recipe
from qc.compiler.reference import Reference
from qc.compiler.replay import settle
from qc.compiler.report.paths import report_path
from qc.compiler.report.report import Report
from qc.compiler.resume import reopen, resumed_passes, resumed_recipe
from qc.compiler.saved import ArchiveFile, Saved
from qc.compiler.script.bind import bind, read_script
from qc.compiler.script.named import named_files
from qc.compiler.script.parse import MAX_BYTES, Source
from qc.compiler.selfcheck import write_checked
from qc.ir.archive import SUFFIX, is_archive
from qc.ir.errors import InputError, abridge, suggest
from qc.ir.formats import input_formats
from qc.ir.module import Module
from qc.ir.plan import WIDE_TYPES_OPSET
from qc.ir.target import TARGETS
from qc.passes.context import Context
from qc.passes.finetune.checkpoint import checkpoint_folder, discard_checkpoints
from qc.passes.finetune.options import UserLoss
from qc.passes.finetune.steps import require_torch
from qc.passes.manager import finish_stage, run_passes
from qc.passes.precision.requirement import Metric, Requirement
from qc.passes.referee import Referee
from qc.runtime.files import StrPath, check_writable, read_text
from qc.runtime.modelfile import ModelFile
from qc.runtime.providers import choose_provider
from qc.runtime.reporter import Reporter
from qc.runtime.samples import SampleSource
from qc.runtime.session import RuntimeRefusal, Session
from qc.runtime.timing import made_up_feed

_MOST_UNHELD = 8


def compile_model(
    model: StrPath,
    *,
    script: StrPath | None = None,
    calib: SampleSource | None = None,
    output: StrPath | None = None,
    target: str | None = None,
    start_node_names: Sequence[str] = (),
    end_node_names: Sequence[str] = (),
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    opset: int | None = None,
    seed: int | None = None,
    dump_ir: StrPath | None = None,
    strict: bool = False,
    metric: Metric | None = None,
    min_metric: float | None = None,
    provider: str = "cpu",
    loss: UserLoss | None = None,
    html: StrPath | None = None,
    save_ir: StrPath | None = None,
    emit_script: StrPath | None = None,
    tune: bool = False,
) -> Report:
    """Compile `model`, write the result and its JSON report, and return the report.

    The arguments are those of `qc compile`. `calib` may also be an array, arrays by input name, or an iterable of
    either. `metric(float_outputs, quantized_outputs)` takes one mapping of outputs for each held-back sample, and
    `min_metric` is required of it as by a `require`. `loss(outputs, float_outputs, rows)` switches finetuning on and
    replaces its loss: it takes torch tensors by output name, and the index in `calib` of each of their rows.
    Nothing is printed. Raises a `QcError`.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model must be a path, not a {type(model).__name__}", fix="save it with onnx.save first")
    if isinstance(start_node_names, str) or isinstance(end_node_names, str):
        raise InputError("start_node_names and end_node_names are lists of names")
    options = LoadOptions(start_node_names, end_node_names, input_shapes or {}, opset)
    script, output, dump_ir = (None if path is None else Path(path) for path in (script, output, dump_ir))
    job = Job(Path(model), script, output, dump_ir, calib, target, seed, options, metric, min_metric, provider, loss)
    extras = Extras(*(None if path is None else Path(path) for path in (html, save_ir, emit_script)))
    return compile_job(replace(job, extras=extras, tune=tune), Reporter(strict))


def check_script(script: StrPath, *, model: StrPath | None = None) -> list[str]:
    """Check a script, and with a model also its selectors. Returns the warnings; raises an `InputError`."""
    reporter = Reporter()
    check_job(Path(script), None if model is None else Path(model), LoadOptions(), reporter)
    return [str(notice) for notice in reporter.notices if notice.level == "warning"]


@dataclass(frozen=True)
class Job:
    model: Path
    script: Path | None = None
    output: Path | None = None
    dump_folder: Path | None = None
    calib: SampleSource | None = None
    target: str | None = None
    seed: int | None = None
    options: LoadOptions = field(default_factory=LoadOptions)
    metric: Metric | None = None
    min_metric: float | None = None
    provider: str = "cpu"
    loss: UserLoss | None = None
    extras: Extras = field(default_factory=Extras)
    tune: bool = False


def compile_job(job: Job, reporter: Reporter) -> Report:
    source = Source(read_text(job.script, "script", MAX_BYTES), str(job.script)) if job.script else None
    saved = Saved.open(job.model) if is_archive(job.model) else None
    recipe = _recipe(job, source, saved, reporter)
    ctx = Context(reporter, batch_size=recipe.calibration.batch_size, seed=recipe.seed, dump_folder=job.dump_folder)
    ctx.provider = choose_provider(job.provider, reporter)
    output = job.output or job.model.parent / (job.model.name.removesuffix(".onnx").removesuffix(SUFFIX) + ".q.onnx")
    samples = [Path(job.calib)] if isinstance(job.calib, str | Path) else []
    scripted = [job.script, *(path for path, _ in named_files(job.script))] if job.script else []
    _check_outputs(output, job.extras, [job.model, *samples, *scripted])
    sampled = job.calib is not None or recipe.calibration.dataset is not None
    if saved:
        module, file = _stored_module(job, saved, recipe, ctx)
    else:
        module, file = float_module(job.model, recipe, job.options, ctx)
    _check_outputs(output, job.extras, file.data_files)
    for name, options in recipe.trainings.items() if sampled and not module.trained else ():
        require_torch(name, options.span)
        ctx.checkpoints = checkpoint_folder(output)
        check_writable(ctx.checkpoints / f"{name}.npz")
    if sampled or not saved:
        ctx.pool, ctx.fit, ctx.held = calibration_samples(module, recipe, job.calib, reporter)
    if ctx.fit is not None and not ctx.can_measure and recipe.level >= 0 and not module.trained:
        reporter.note("too few samples to choose steps by measuring, which takes about 32: safe defaults apply")
    reference = Reference.of(
        module, file, unchanged=not (saved or recipe.changes_model or job.options.cuts or job.options.input_shapes)
    )
    ctx.source = reference.whole
    if ctx.fit is not None:
        ctx.referee = Referee(reference.judged, ctx.held or ctx.fit.spread(_MOST_UNHELD))
    if job.options.input_shapes:
        _check_shapes(module, reference)
    _check_requirement(module, recipe.requirement, ctx)
    if saved:
        steps = resumed_passes(saved, recipe, module, ctx, new_script=source is not None, tune=job.tune)
    else:
        steps = pipeline.quantization_passes(recipe, module, ctx, file.size)
    unclipped = before_clipping(module, steps, ctx)
    run_passes(settle(steps, recipe, reporter), module, ctx)
    report = write_checked(module, recipe, reference, job.script, output, ctx)
    if ctx.checkpoints:
        discard_checkpoints(ctx.checkpoints)
    source = source or Source(saved.script if saved else "", str(job.model))
    compiled = Compiled(module, recipe, source, steps, unclipped, saved.record if saved else None)
    return write_extras(compiled, job.extras, report, ctx)


def check_job(script: Path, model: Path | None, options: LoadOptions, reporter: Reporter) -> None:
    recipe = read_script(script, reporter, has_model=model is not None)
    recipe.check_target()
    if model is not None:
        float_module(model, recipe, options, Context(reporter))


def _recipe(job: Job, source: Source | None, saved: Saved | None, reporter: Reporter) -> Recipe:
    """The script, with the job's own settings laid over it."""
    if saved:
        recipe = resumed_recipe(saved, job.model, source, reporter)
    else:
        recipe = bind(source, Path(source.file).parent, reporter, has_model=True) if source else Recipe()
    if job.target is not None and job.target not in TARGETS:
        raise InputError(f"unknown target '{job.target}'", fix=suggest(job.target, TARGETS))
    if job.seed is not None and job.seed < 0:
        raise InputError("the seed cannot be negative")
    if (job.metric is None) != (job.min_metric is None):
        raise InputError("metric and min_metric go together")
    if job.metric and job.calib is None and recipe.calibration.dataset is None:
        raise InputError("a metric needs samples", fix="give calib")
    recipe.target, recipe.seed = job.target or recipe.target, recipe.seed if job.seed is None else job.seed
    recipe.requirement = replace(recipe.requirement, metric=job.metric, min_metric=job.min_metric)
    recipe.check_target()
    recipe.tune = job.tune or recipe.requirement.min_speedup is not None
    if recipe.tune and TARGETS[recipe.target].gpu:
        what, place = ("--tune", None) if job.tune else ("min_speedup", recipe.requirement.span)
        fix = f"drop it, and measure with `qc bench --provider {recipe.target}`"
        raise InputError(f"{what} measures on the CPU, which says nothing of target {recipe.target}", place, fix)
    if job.loss is not None:
        if not callable(job.loss):
            raise InputError(f"the loss must be a function, not a {type(job.loss).__name__}")
        recipe.finetune = replace(recipe.finetune, loss=job.loss)
        if not recipe.training["finetune"].requested:
            recipe.training["finetune"] = recipe.training["finetune"].then(None, "enabled")
    if recipe.level == 0 and recipe.trainings:
        reporter.note("training starts from the result of level 1, which runs in place of level 0", recipe.level_span)
        recipe.level = 1
    return recipe


def _check_outputs(output: Path, extras: Extras, inputs: Sequence[Path]) -> None:
    if output.suffix.lower() == ".json":
        raise InputError("the output cannot end in .json: its report does", str(output), "end it in .onnx")
    check_writable(output, inputs)
    check_writable(report_path(output), inputs)
    extras.check(output, inputs)


def _check_shapes(module: Module, reference: Reference) -> None:
    """Shapes that the user has fixed must be ones that the model runs on. Only real numbers can be made up safely."""
    formats = input_formats(module)
    if all(f.shape is not None and None not in f.shape[1:] and f.dtype.startswith(("float", "uint8")) for f in formats):
        try:
            Session(reference.whole).run(made_up_feed(formats))
        except RuntimeRefusal as error:
            raise InputError(error.message, "--input-shape", "check the order of the axes, and the channels") from None


def _check_requirement(module: Module, wanted: Requirement, ctx: Context) -> None:
    if not wanted.on_accuracy or ctx.referee is None:
        return
    if not ctx.can_measure:
        message = "there are too few samples to confirm a requirement on accuracy on some that were not fitted to"
        raise InputError(message, wanted.span, "give at least 16, and better a few hundred")
    exact = ctx.referee.score(module)
    if wanted.min_snr is not None and exact.snr is None:
        raise InputError("min_snr cannot be measured: no output holds real numbers", wanted.span, "use min_agreement")
    if wanted.min_agreement is not None and exact.agreement is None:
        raise InputError(
            "min_agreement cannot be measured: no output chooses among classes", wanted.span, "use min_snr"
        )


def _stored_module(job: Job, saved: Saved, recipe: Recipe, ctx: Context) -> tuple[Module, ModelFile]:
    if job.options.cuts or job.options.input_shapes:
        message = "an archive cannot be cut, or given other shapes"
        raise InputError(message, str(job.model), "compile the ONNX file with those options")
    start, module = time.perf_counter(), reopen(saved, recipe, job.options.max_opset)
    finish_stage("load", module, ctx, time.perf_counter() - start)
    return module, ArchiveFile(job.model, (), saved.record)


def float_module(model: Path, recipe: Recipe, options: LoadOptions, ctx: Context) -> tuple[Module, ModelFile]:
    """The model as the script describes it, with every selector checked."""
    capped = options.max_opset is not None and options.max_opset < WIDE_TYPES_OPSET
    if recipe.wide_types and capped:
        message = f"4-bit and 16-bit types need opset {WIDE_TYPES_OPSET}, but --opset is {options.max_opset}"
        raise InputError(message, recipe.wide_types, "raise or drop --opset, or use 8 bits")
    if recipe.wide_types or (recipe.requirement and not capped):
        options = replace(options, min_opset=WIDE_TYPES_OPSET)
    patterns = [pattern for selector in recipe.selectors for pattern in selector.patterns if pattern.scope]
    if len(scopes := dict.fromkeys(pattern.scope for pattern in patterns)) > 1:
        other = next(pattern for pattern in patterns if pattern.scope != patterns[0].scope)
        raise InputError(
            f"the script is for several networks ({abridge(scopes)})", other.span, "give each model a script of its own"
        )
    start = time.perf_counter()
    module, file = load(model, options)
    module.target = TARGETS[recipe.target]
    finish_stage("load", module, ctx, time.perf_counter() - start)
    run_passes(pipeline.float_passes(recipe, module), module, ctx)
    for selector in recipe.selectors:
        selector.resolve(module)
    return module, file
