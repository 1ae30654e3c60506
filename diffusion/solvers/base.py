"""Turns a solver's formulas into the rows of a Plan.

A formula is linear in the registers, so evaluating it on one-hot vectors gives its coefficients.
Its times arrive as columns, one row per step, so one evaluation covers many steps.
"""

import abc
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from diffusion.checks import check_count, check_name
from diffusion.numerics import Array, is_traced, safe_sqrt, xp
from diffusion.plan import HISTORY, Rows
from diffusion.schedules import Point, Schedule

# One more column, of arbitrary values, shows whether a formula is linear.
_PROBE = np.array([-1.7, 0.6, 2.3, -0.4, 1.2, -2.9, 0.8])
_REGISTERS = np.column_stack([np.eye(HISTORY + 3), _PROBE])


class Registers(NamedTuple):
    x: Array
    u: Array
    m: Sequence[Array]
    z: Array


def registers() -> Registers:
    x, u, *m, z = _REGISTERS
    return Registers(x, u, m, z)


@dataclasses.dataclass(frozen=True)
class Step:
    """One step from `s` to `t`, as a formula sees it."""

    schedule: Schedule
    reads: str  # what the network outputs are read as: "x0" or "eps"
    s: Point
    t: Point
    x: Array  # the state at s
    z: Array  # fresh unit noise
    m: Sequence[Array] = ()  # multistep: the outputs at s and before it, newest first
    past: Sequence[Point] = ()  # multistep: where each of those was computed

    @property
    def h(self) -> Array:
        return self.t.log_snr - self.s.log_snr

    @property
    def nodes(self) -> list[Array]:
        """Where each of `past` lies, in units of h from s: 0 first, then negative."""
        return [(point.log_snr - self.s.log_snr) / self.h for point in self.past]

    def part(self, fraction: float) -> Step:
        """The first `fraction` of this step, measured in λ."""
        time = self.schedule.inverse_log_snr(self.s.log_snr + fraction * self.h)
        return dataclasses.replace(self, t=self.schedule.at(time))


def make_rows(at: Point, x: Array, u: Array, reads: str) -> Rows:
    """The rows that call the network at the column of times `at`, and then set x and u."""
    count = len(at.time)
    both = xp.stack([xp.broadcast_to(row, (count, len(_PROBE) + 1)) for row in (x, u)], axis=1)
    weights, probed = both[..., :-1], both[..., -1]
    if not is_traced(both) and (abs(weights @ _PROBE - probed) > 1e-3 * abs(both).sum(-1)).any():
        raise ValueError("A solver's formula must be linear in step.x, step.m and step.z.")
    return Rows(at.take(np.s_[:, 0]), weights, np.full(count, reads == "x0"))


def _runs(kinds: Iterable[Any]) -> Iterator[tuple[Any, np.ndarray]]:
    """Each stretch of equal kinds, with its indices as a column."""
    for kind, run in itertools.groupby(enumerate(kinds), key=lambda item: item[1]):
        yield kind, np.array([[index] for index, _ in run])


def _keywords(formula: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(formula).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solver(abc.ABC):
    order: int  # of convergence on the ODE, from exact starting values
    reads: str = "x0"
    grid: str | None = "karras"  # the default; None leaves the choice to the schedule
    denoise_final: bool = False  # the default
    noise: bool | str = False  # whether it adds noise, or the option that does unless it is 0
    least_calls: int = 1  # on a named grid
    ratio_form: bool = False  # no logarithms: it accepts α = 0 and steps of length zero

    def __post_init__(self) -> None:
        check_name("output to read", self.reads, ("x0", "eps"))

    @property
    @abc.abstractmethod
    def options(self) -> dict[str, Any]:
        """The solver's options and their defaults."""

    @property
    def calls_per_step(self) -> int:
        return 1

    def steps_for(self, nfe: int) -> int:
        return math.ceil(nfe / self.calls_per_step)

    @abc.abstractmethod
    def rows(self, schedule: Schedule, times: Array, nfe: int, **options: Any) -> Rows:
        """`nfe` rows that lead from times[0] to times[-1]."""

    def is_stochastic(self, options: dict[str, Any]) -> bool:
        if isinstance(self.noise, bool):
            return self.noise
        return is_traced(options[self.noise]) or bool(options[self.noise] != 0)


@dataclasses.dataclass(frozen=True)
class Multistep(Solver):
    """One call per step. `update(step, **options)` returns x_t, from up to `history` outputs.

    `correct(step, m_t, **options)` redoes a step once the output at its end is known.
    """

    update: Callable[..., Array]
    history: int = 1
    correct: Callable[..., Array] | None = None
    lower_order_final: bool = False  # the default

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("history", self.history, most=HISTORY - bool(self.correct))

    @property
    def options(self) -> dict[str, Any]:
        taper = {"lower_order_final": self.lower_order_final} if self.history > 1 else {}
        return _keywords(self.update) | taper

    def rows(self, schedule: Schedule, times: Array, nfe: int, **options: Any) -> Rows:
        orders = np.minimum(np.arange(nfe) + 1, self.history)
        if options.pop("lower_order_final", False):
            orders = np.minimum(orders, nfe - np.arange(nfe))
        points, r = schedule.at(times), registers()

        def step(i: np.ndarray, x: Array, m: Sequence[Array]) -> Step:
            past = [points.take(i - age) for age in range(len(m))]
            return Step(schedule, self.reads, past[0], points.take(i + 1), x, r.z, m, past)

        parts = []
        for (previous, order), i in _runs(itertools.pairwise([0, *orders])):
            x = r.x
            if self.correct and previous:
                x = self.correct(step(i - 1, x, r.m[1 : previous + 1]), r.m[0], **options)
            u = self.update(step(i, x, r.m[:order]), **options)
            parts.append(make_rows(points.take(i), x if self.correct else u, u, self.reads))
        return Rows.join(parts)


@dataclasses.dataclass(frozen=True)
class Singlestep(Solver):
    """`formulas[k − 1](step, network)` returns x_t, and calls `network(u, point)` k times.

    A budget that the last formula does not divide ends on the shorter ones. Every singlestep
    solver takes EDM's churn (arXiv 2206.00364, algorithm 2), which adds noise between steps.
    """

    formulas: Sequence[Callable[..., Array]]
    noise: bool | str = dataclasses.field(default="churn", kw_only=True)
    always_lower_final: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {"churn": 0.0, "churn_min": 0.0, "churn_max": math.inf, "churn_noise": 1.0}

    @property
    def calls_per_step(self) -> int:
        return len(self.formulas)

    def steps_for(self, nfe: int) -> int:
        return super().steps_for(nfe + (self.always_lower_final and nfe > 0))

    def rows(self, schedule: Schedule, times: Array, nfe: int, **options: Any) -> Rows:
        steps, extra = len(times) - 1, self.calls_per_step - 1
        calls = 1 + np.clip(nfe - steps - extra * np.arange(steps), 0, extra)
        points = schedule.at(times)
        raised, keep, add = points, np.ones(steps + 1), np.zeros(steps + 1)
        if self.is_stochastic(options):
            raised, keep, add = _churn(schedule, points, **options)
        r, parts = registers(), []
        for count, i in _runs(calls):
            step = Step(schedule, self.reads, raised.take(i), points.take(i + 1), r.x, r.z)
            stages = []
            for stage in range(count):
                x_t, visits = replay(self.formulas[count - 1], step, r.m[stage::-1])
                if stage + 1 < count:
                    x, u = r.x, visits[stage + 1][0]
                else:
                    x = u = keep[i + 1] * x_t + add[i + 1] * r.z
                stages.append(make_rows(visits[stage][1], x, u, self.reads))
            parts.append(jax.tree.map(_interleave, *stages))
        return Rows.join(parts)


def replay(
    formula: Callable[..., Array], step: Step, outputs: Sequence[Array]
) -> tuple[Array, list[tuple[Array, Point]]]:
    """Run a formula with the outputs known so far, and record where it calls the network."""
    visits, known = [], iter(outputs)

    def network(u: Array, at: Point) -> Array:
        visits.append((u, at))
        return next(known, 0.0)

    return formula(step, network), visits


def _interleave(*stages: Array) -> Array:
    return xp.stack(stages, axis=1).reshape(-1, *stages[0].shape[1:])


def _churn(
    schedule: Schedule,
    points: Point,
    churn: Array,
    churn_min: Array,
    churn_max: Array,
    churn_noise: Array,
) -> tuple[Point, Array, Array]:
    """Raise σ/α by 1 + γ between steps: the raised points, and the weights of x and z for it."""
    steps = len(points.time) - 1
    level = points.sigma / points.alpha
    between = (np.arange(steps + 1) % steps > 0) & (churn_min <= level) & (level <= churn_max)
    gamma = between * xp.minimum(churn / steps, math.sqrt(2) - 1)
    log_snr = xp.maximum(points.log_snr - xp.log1p(gamma), points.log_snr[0])
    raised = schedule.at(xp.where(between, schedule.inverse_log_snr(log_snr), points.time))
    spread = raised.sigma * safe_sqrt(-xp.expm1(2 * (log_snr - points.log_snr)))
    return raised, raised.alpha / points.alpha, churn_noise * spread
