"""Schedules by name, for configs, and as plain data, for files."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from diffusion.checks import check_name, look_up
from diffusion.schedules import betas, continuous
from diffusion.schedules.base import Schedule

_TABLES: dict[str, Callable[..., Any]] = {
    "linear": betas.linear_betas,
    "scaled_linear": betas.scaled_linear_betas,
    "cosine": betas.cosine_betas,
    "betas": lambda betas=(): betas,
}
_CONTINUOUS: dict[str, Callable[..., Schedule]] = {
    "vp_linear": continuous.vp_linear,
    "vp_cosine": continuous.vp_cosine,
    "sub_vp": continuous.sub_vp,
    "ve": continuous.ve,
    "edm": continuous.edm,
    "flow": continuous.flow,
}
_STORED: dict[str, Any] = {
    "discrete": betas.Discrete,
    "vp_linear": continuous.VPLinear,
    "vp_cosine": continuous.VPCosine,
    "sub_vp": continuous.SubVP,
    "ve": continuous.VE,
    "edm": continuous.EDM,
    "flow": continuous.Flow,
}


def named(name: str, zero_terminal_snr: bool = False, **options: Any) -> Schedule:
    make = look_up("schedule", name, _TABLES | _CONTINUOUS)
    for option in options:
        check_name(f"{name} schedule option", option, inspect.signature(make).parameters)
    if name in _CONTINUOUS:
        if zero_terminal_snr:
            raise ValueError(f"zero_terminal_snr applies to discrete schedules, not to {name}.")
        return make(**options)
    table = make(**options)
    return betas.discrete(betas.zero_terminal_snr(table) if zero_terminal_snr else table)


def to_dict(schedule: Any) -> dict[str, Any]:
    names = {kind: name for name, kind in _STORED.items()}
    if type(schedule) not in names:
        raise ValueError("A schedule defined by functions cannot be stored in a checkpoint.")
    return {"kind": names[type(schedule)], **dataclasses.asdict(schedule)}


def from_dict(saved: Mapping[str, Any]) -> Schedule:
    fields = {key: tuple(value) if key == "betas" else value for key, value in saved.items()}
    return look_up("schedule", fields.pop("kind"), _STORED)(**fields)
