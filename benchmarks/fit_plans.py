"""`python -m benchmarks.fit_plans [calls ...]` makes the linear part of the shipped Plans."""

import sys

import jax

import diffusion
from benchmarks.timing import CIFAR
from diffusion.tuning.shipped import FOLDER

# By calls: the steps of refinement, and the times, from earlier searches and refinements.
RECIPES = {
    3: (8, [0.6951, 0.4599, 0.1853]),
    4: (8, [0.7469, 0.5303, 0.3161, 0.0932]),
    5: (24, [0.796, 0.548, 0.408, 0.255, 0.08]),
    6: (0, [0.8229, 0.6434, 0.4884, 0.3219, 0.1562, 0.0387]),
    8: (24, [0.844, 0.668, 0.548, 0.452, 0.34, 0.218, 0.098, 0.023]),
    10: (8, [0.8956, 0.7612, 0.6522, 0.5471, 0.4374, 0.3213, 0.2079, 0.1149, 0.0514, 0.0138]),
}

if __name__ == "__main__":
    denoiser = diffusion.load_pretrained(CIFAR)
    # This network jitters in time, and 88 calls are the fewest that we saw average it out.
    tuner = diffusion.Tuner(denoiser, key=jax.random.key(0), num_samples=256, teacher_nfe=88)
    for nfe in map(int, sys.argv[1:] or RECIPES):
        tuner.refine_steps, times = RECIPES[nfe]
        diffusion.save_plan(tuner.fit(nfe, times), FOLDER / CIFAR / f"{nfe}.npz")
