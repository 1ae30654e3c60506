"""The rows of DDIM's Table 1, and DPM-Solver's, on the model that `fashion_mnist` trains."""

from ml_collections import ConfigDict

from diffusion.experiments import load_config


def get_config() -> ConfigDict:
    config = load_config("fashion_mnist")
    config.sample.solvers = (
        {"solver": "ddim", "grid": "ddim_quadratic", "eta": (0.0, 0.2, 0.5, 1.0)},
        {"solver": "ddpm", "grid": "ddim_quadratic", "variance": "large", "clip": "static"},
        {"solver": "dpm_solver_3s", "grid": "log_snr"},
        {"solver": "dpmpp_2m", "grid": "log_snr"},
    )
    config.sample.nfes = (10, 20, 50)
    config.sample.num_samples = 300
    config.sample.metrics = ("fd",)
    config.metrics.num_real = 10_000
    return config
