"""Data sources, and the stream of training batches."""

from diffusion.data.batches import training_batches
from diffusion.data.dataset import DataOptions, Dataset
from diffusion.data.sources import load_dataset

__all__ = ["DataOptions", "Dataset", "load_dataset", "training_batches"]
