"""The one form that every data source takes."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence

import grain
import numpy as np
from tqdm import tqdm

from diffusion.files import digest

Batch = tuple[np.ndarray, np.ndarray]  # samples and labels
Record = tuple[np.ndarray, int]


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The `data` section of a config. Zero or empty means: as the source has it."""

    size: int | tuple[int, ...] = 0
    keep_size: bool = False  # refuse a folder of mixed sizes, and shrink no large images
    channels: int = 0
    split: str = "train"
    directory: str = ""  # TFDS's data_dir
    layout: str = ""
    value_range: tuple[float, ...] = ()
    memory_gb: float = 2.0  # larger sets stream


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Samples of one shape, by index. `read` returns them as they are stored."""

    read: Callable[[np.ndarray], Batch]
    count: int
    shape: tuple[int, ...]
    value_range: tuple[float, ...] = (0, 255)  # the stored values that become −1 and 1
    class_names: Sequence[str] = ()
    streams: bool = False

    def __len__(self) -> int:
        return self.count

    def take(self, indices: np.ndarray) -> Batch:
        """Float32 samples, with images in [−1, 1], and int32 labels."""
        samples, labels = self.read(np.asarray(indices))
        low, high = map(float, self.value_range)
        centred = samples.astype(np.float32) - (low + high) / 2
        return centred / ((high - low) / 2), labels.astype(np.int32)

    def fingerprint(self) -> str:
        """Covers every sample of a set in memory, and 256 spread over one that streams."""
        probes = min(self.count, 256) if self.streams else self.count
        indices = np.arange(probes) * self.count // probes
        parts = np.array_split(indices, math.ceil(probes / 4096))
        return digest(self.count, self.value_range, [digest(self.read(part)) for part in parts])


def from_arrays(
    samples: np.ndarray,
    labels: np.ndarray | None = None,
    value_range: tuple[float, ...] = (0, 255),
    class_names: Sequence[str] = (),
) -> Dataset:
    known = np.zeros(len(samples), np.int32) if labels is None else labels
    if labels is not None and not class_names:
        class_names = [str(label) for label in range(int(labels.max()) + 1)]
    return Dataset(
        lambda indices: (samples[indices], known[indices]),
        len(samples),
        samples.shape[1:],
        value_range,
        class_names,
        streams=isinstance(samples, np.memmap),
    )


def from_records(
    decode: Callable[[int], Record], count: int, class_names: Sequence[str], memory_gb: float
) -> Dataset:
    """A set of uint8 images. If it fits in memory it is decoded once, now."""
    shape = decode(0)[0].shape

    def read(indices: np.ndarray) -> Batch:
        images, labels = zip(*(decode(int(index)) for index in indices), strict=True)
        return np.stack(images), np.array(labels)

    if count * math.prod(shape) > memory_gb * 2**30:
        return Dataset(read, count, shape, class_names=class_names, streams=True)
    images, labels = np.empty((count, *shape), np.uint8), np.empty(count, np.int32)
    parts = np.array_split(np.arange(count), math.ceil(count / 64))
    decoded = grain.MapDataset.source(parts).map(read).to_iter_dataset(read_options(True))
    with tqdm(total=count, desc="Decoding", unit="image", delay=1, leave=False) as bar:
        for part, batch in zip(parts, decoded, strict=True):
            images[part], labels[part] = batch
            bar.update(len(part))
    return from_arrays(images, labels if class_names else None, class_names=class_names)


def read_options(decoding: bool) -> grain.ReadOptions:
    threads = min(os.cpu_count() or 1, 16) if decoding else 1
    return grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
