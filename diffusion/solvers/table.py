"""Every named solver. A new one needs a formula and a line here."""

from typing import Any

from diffusion.solvers import adams, classical, ddim, dpm_solver, unipc
from diffusion.solvers.base import Multistep, Singlestep, Solver

_DPM = (dpm_solver.first_order, dpm_solver.second_order, dpm_solver.third_order)
_TAPERED: dict[str, Any] = {"lower_order_final": True, "grid": None}

# Default grids and options are those that did best on the CIFAR-10 network: see docs/solvers.md.
SOLVERS: dict[str, Solver] = {
    "ddim": Multistep(ddim.ddim, order=1, noise="eta", ratio_form=True),
    "ddpm": Multistep(
        ddim.ddpm, order=1, noise=True, ratio_form=True, denoise_final=True, grid=None
    ),
    "dpm_solver_1": Singlestep(_DPM[:1], order=1, reads="eps"),
    "dpm_solver_2s": Singlestep(_DPM[:2], order=2, reads="eps"),
    "dpm_solver_3s": Singlestep(_DPM, order=3, reads="eps", always_lower_final=True),
    "dpm_solver_2m": Multistep(dpm_solver.multistep, history=2, order=2, reads="eps"),
    "dpm_solver_3m": Multistep(dpm_solver.multistep, history=3, order=2, reads="eps"),
    "dpmpp_2s": Singlestep(_DPM[:2], order=2),
    "dpmpp_3s": Singlestep(_DPM, order=3, always_lower_final=True),
    "dpmpp_2m": Multistep(dpm_solver.multistep, history=2, order=2),
    "dpmpp_3m": Multistep(dpm_solver.multistep, history=3, order=2),
    "dpmpp_2m_sde": Multistep(dpm_solver.sde_2m, history=2, order=2, noise="eta", **_TAPERED),
    "dpmpp_3m_sde": Multistep(dpm_solver.sde_3m, history=3, order=2, noise="eta", **_TAPERED),
    "unipc_2": Multistep(unipc.predict, history=2, correct=unipc.correct, order=3, **_TAPERED),
    "unipc_3": Multistep(unipc.predict, history=3, correct=unipc.correct, order=4, **_TAPERED),
    "ipndm": Multistep(adams.ipndm, history=4, order=2, reads="eps"),
    "deis": Multistep(adams.deis, history=3, order=3, reads="eps"),
    "euler": Singlestep((classical.euler,), order=1, least_calls=2, grid=None),
    "heun": Singlestep((classical.euler, classical.heun), order=2, least_calls=2, grid=None),
    "euler_maruyama": Multistep(
        classical.euler_maruyama, order=1, reads="eps", noise=True, denoise_final=True, grid=None
    ),
}
CONVERGED = "unipc_3"  # in many calls on the schedule's own grid, it stands for the exact solution
