"""Returns to float the few layers that would wreck a model."""

import math
from dataclasses import dataclass, replace

from qc.ir.errors import abridge
from qc.ir.module import Fact, Module
from qc.ir.plan import FLOAT_BITS, Precision
from qc.passes.calibration.calibrate import Calibrate
from qc.passes.context import Context, Decision
from qc.passes.manager import Pass, apply
from qc.passes.precision.sensitivity import free_layers, measure_harm, noise, replan

_MOST_LAYERS = 0.1
_LEAST_SHARE = 0.06
"""Of the noise that is left. A layer that makes less is not worth its speed."""
_LEAST_GAIN = 2.0
_LEAST_MEASURED_GAIN = 1.0
_GOOD_SNR = 25.0


@dataclass(frozen=True)
class Rescue(Pass):
    """If the SNR is poor and at most a tenth of the layers make most of the noise, compute those in float."""

    name = "rescue"
    requires = frozenset({Fact.WEIGHTS})

    below: float
    """The SNR under which it looks for such layers."""
    calibrate: Calibrate
    refit: tuple[Pass, ...] = ()

    def run(self, module: Module, ctx: Context) -> None:
        free = free_layers(module)
        if not ctx.can_measure or not free or (before := ctx.snr(module)) >= self.below:
            return
        harm = measure_harm(module, ctx, free, self.calibrate)
        total = sum(harm.values())
        left, chosen = total, {}
        for name, share in list(harm.items())[: max(2, math.floor(_MOST_LAYERS * len(free)))]:
            if share < _LEAST_SHARE * left or left < noise(_GOOD_SNR):
                break
            chosen[name] = _rescued(free[name])
            left -= share
        # Layers that the script has set may be the ones at fault.
        if left > total * noise(_LEAST_GAIN) or total - left < noise(before) / 4:
            return
        trial = replan(module, ctx, chosen, self.calibrate)
        apply(self.refit, trial, ctx)
        after = ctx.snr(trial)
        ctx.decisions.append(
            Decision(self.name, round(before, 2), round(after, 2), after >= before + _LEAST_MEASURED_GAIN)
        )
        if ctx.decisions[-1].kept:
            module.plan = trial.plan
            ctx.reporter.note(
                f"rescued {abridge(chosen, 12)}: with these in float, the SNR rises from {before:.1f} to {after:.1f} dB"
            )


def _rescued(precision: Precision) -> Precision:
    """Float arithmetic; and float weights too, if the arithmetic was float already."""
    result = precision.in_float("rescue", "8 bits there would wreck the result")
    return result if precision.integer else replace(result, weight_bits=FLOAT_BITS)
