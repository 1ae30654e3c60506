"""DPM-Solver-fast on the discrete CIFAR-10 checkpoint, with Type-1 and Type-2 labels."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config

# The one published figure that we hold. It is from secondary sources, which do not give its type.
FID = {12: 4.65}


def get_config() -> ConfigDict:
    config = load_config("papers/base")
    config.paper.source = "Lu et al., arXiv 2206.00927, as quoted elsewhere without its type"
    config.sample.nfes = (10, 12, 15, 20, 50, 200, 1000)
    fast = {"solver": "dpm_solver_3s", "grid": "log_snr", "labels": ("type1", "type2")}
    config.sample.solvers = (
        fast | {"nfe_range": (1, 15), "t_min": 1e-3, "published": FID},
        fast | {"nfe_range": (16, 100_000), "t_min": 1e-4},
    )
    return config
