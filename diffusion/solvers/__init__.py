"""Solvers: pure functions from a schedule and a time grid to a Plan."""

from diffusion.solvers.base import Multistep, Singlestep, Solver, Step
from diffusion.solvers.planning import make_plan
from diffusion.solvers.table import SOLVERS

__all__ = ["SOLVERS", "Multistep", "Singlestep", "Solver", "Step", "make_plan"]
