"""UniPC (Zhao et al., arXiv 2302.04867): a corrector that reuses the next step's call.

UniPC-p has order p + 1, at one call per step. The paper's linear systems amount to integrating the
polynomial through the outputs, except with two outputs, where it fixes the weight at ½ B(h).
"""

from diffusion.checks import check_name
from diffusion.numerics import Array
from diffusion.solvers.base import Step
from diffusion.solvers.exponential import advance, advance_through, taylor_weight


def _update(step: Step, nodes: list[Array], outputs: list[Array], variant: str) -> Array:
    check_name("variant", variant, ("bh1", "bh2"))
    if len(outputs) != 2:
        return advance_through(step, nodes, outputs)
    b = step.t.alpha * step.h if variant == "bh1" else taylor_weight(step, 0)
    return advance(step, outputs[0]) + b / 2 * (outputs[1] - outputs[0]) / nodes[1]


def predict(step: Step, *, variant: str = "bh2") -> Array:
    """UniP. B(h) is h for "bh1", and 1 − e^(−h) for "bh2"."""
    return _update(step, step.nodes, list(step.m), variant)


def correct(step: Step, m_t: Array, *, variant: str = "bh2") -> Array:
    """UniC: the same step, with the output at its end as one more node."""
    return _update(step, [*step.nodes, 1.0], [*step.m, m_t], variant)
