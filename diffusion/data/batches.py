"""The stream of training batches."""

import functools
from collections.abc import Iterator

import grain
import numpy as np

from diffusion.data.dataset import Batch, Dataset, read_options


def training_batches(
    dataset: Dataset, batch_size: int, seed: int, steps: range, rows: np.ndarray
) -> Iterator[Batch]:
    """This process's `rows` of each step's batch, read ahead in the background.

    Each epoch is a fresh shuffle, and batch k is a function of the seed and k alone. The step count
    is therefore the whole position in the data, on any number of hosts.
    """

    @functools.lru_cache(maxsize=4)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(dataset))

    def load(step: int) -> Batch:
        epochs, indices = np.divmod(step * batch_size + rows, len(dataset))
        for epoch in np.unique(epochs):
            indices[epochs == epoch] = order(epoch)[indices[epochs == epoch]]
        return dataset.take(indices)

    batches = grain.MapDataset.range(steps.start, steps.stop).map(load)
    return iter(batches.to_iter_dataset(read_options(dataset.streams)))
