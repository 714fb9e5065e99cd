"""Which passes a recipe calls for, and in what order."""

from qc.compiler.recipe import Recipe
from qc.passes.calibration.calibrate import Calibrate
from qc.passes.calibration.weights import ClipWeights, RoundWeights
from qc.passes.canonicalize.affine import FoldAffine
from qc.passes.canonicalize.constants import FoldConstants
from qc.passes.canonicalize.naming import NameLayers
from qc.passes.canonicalize.pad import FoldPad
from qc.passes.canonicalize.patterns import FusePatterns
from qc.passes.canonicalize.simplify import Simplify
from qc.passes.context import Context
from qc.passes.manager import Pass
from qc.passes.modify.inputs import ChangeInputs
from qc.passes.modify.nms.heads import ExposeHeads
from qc.passes.precision.assign import AssignPrecision
from qc.passes.precision.compress import Compress
from qc.passes.precision.place import Place

CANONICALIZE: tuple[Pass, ...] = (FoldConstants(), Simplify(), FusePatterns(), FoldPad(), FoldAffine())


def float_passes(recipe: Recipe) -> list[Pass]:
    """From the graph as loaded to the float model that the script describes."""
    steps = [*CANONICALIZE, NameLayers(frozenset(recipe.layer_names))]
    if recipe.nms:
        steps.append(ExposeHeads(recipe.nms.config))
    steps += recipe.outputs
    if recipe.nms:
        steps.append(recipe.nms)
    if recipe.inputs:
        steps.append(ChangeInputs(tuple(recipe.inputs)))
    return steps


def quantization_passes(recipe: Recipe, ctx: Context) -> list[Pass]:
    """From the float model to a complete plan."""
    steps: list[Pass] = [Simplify(), FoldAffine()] if recipe.changes_model else []
    steps.append(AssignPrecision(tuple(recipe.precision)))
    if recipe.weight_clipping:
        steps.append(ClipWeights(tuple(recipe.weight_clipping)))
    steps += [Compress(bits, ratio) for bits, ratio in ((4, recipe.share_4bit), (16, recipe.ratio_16bit)) if ratio]
    settings = recipe.calibration
    method = "minmax" if settings.method in (None, "auto") else settings.method
    return [*steps, Place(), Calibrate(method, settings.percentiles, tuple(recipe.activation_clipping)), RoundWeights()]
