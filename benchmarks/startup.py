"""Whole commands, in seconds, with the weights already downloaded."""

import tempfile
from functools import partial
from pathlib import Path

import diffusion
from benchmarks.timing import CIFAR, command, race, ratio
from diffusion.experiments.tables import Table

_FIRST_IMAGE = f"""
import jax, numpy as np, diffusion
jax.config.update("jax_compilation_cache_dir", "{{}}")
z = np.random.default_rng(0).standard_normal((1, 32, 32, 3), np.float32)
plan = diffusion.pretrained_plan("{CIFAR}", nfe=5)
diffusion.sample(diffusion.load_pretrained("{CIFAR}"), plan, z).block_until_ready()
"""


def run() -> Table:
    with tempfile.TemporaryDirectory() as scratch:

        def sweep(solvers: str, nfes: str, count: int) -> float:
            settings = {"solvers": solvers, "nfes": nfes, "num_samples": count, "metrics": "()"}
            flags = [f"--config.sample.{key}={value}" for key, value in settings.items()]
            flags += ["--config=cifar10_pretrained", f"--workdir={tempfile.mkdtemp(dir=scratch)}"]
            return command("sample.py", *flags, DIFFUSION_CACHE=scratch)[0]

        cold, warm = (sweep("ddim,dpmpp_2m,unipc_2", "5,10,20", 8) for _ in range(2))
        peer = command("-m", "benchmarks.peer", CIFAR, scratch, 8, 5, 10, 20)[0]
        library = partial(command, "-c", _FIRST_IMAGE.format(Path(scratch, "compiled")))
        plan = partial(diffusion.make_plan, "unipc_3", diffusion.schedules.named("linear"), 1000)
        alone = {
            "First image, warm, library": library,
            "First image and report, warm, sample.py": partial(sweep, "tuned", "5", 1),
            "A Plan of 1,000 calls": plan,
            "--help": partial(command, "sample.py", "--help"),
        }
        seconds = race(*alone.values())
    return [
        ["Command", "Ours", "diffusers", "Ratio"],
        *(
            [f"A sweep, {name}", f"{ours:.3g}", f"{peer:.3g}", ratio(peer, ours)]
            for name, ours in [("cold", cold), ("warm", warm)]
        ),
        *([name, f"{own:.2g}", "", ""] for name, own in zip(alone, seconds, strict=True)),
    ]
