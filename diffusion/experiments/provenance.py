"""The record of what produced a result."""

import json
import platform
from importlib import metadata
from typing import Any

import jax
from ml_collections import ConfigDict

import diffusion

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "ml_collections", "numpy")


def plain(value: Any) -> Any:
    """`value` as it would come back from a JSON file."""
    value = value.to_dict() if isinstance(value, ConfigDict) else value
    return json.loads(json.dumps(value, default=lambda other: f"<{type(other).__name__}>"))


def record(config: ConfigDict) -> dict[str, Any]:
    versions = {"diffusion": diffusion.__version__, "python": platform.python_version()}
    return {
        "config": plain(config),
        "versions": versions | {name: metadata.version(name) for name in _LIBRARIES},
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
    }
