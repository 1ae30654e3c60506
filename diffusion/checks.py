"""Argument checks shared by the whole package. Each raises a ValueError that names the cause."""

import difflib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any


def check_name(kind: str, name: Any, known: Iterable[str]) -> None:
    """Refuse a name that is not among `known`, and suggest the nearest one."""
    known = list(known)
    if name in known:
        return
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}.")


def look_up[T](kind: str, name: Any, table: Mapping[str, T]) -> T:
    check_name(kind, name, table)
    return table[name]


def check_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {wanted}, not a value of type {type(value).__name__}.")


def check_count(name: str, value: Any, *, least: int = 1, most: int | None = None) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_positive(**values: Any) -> None:
    from diffusion.numerics import is_traced  # configs are read without JAX

    for name, value in values.items():
        if not is_traced(value) and (isinstance(value, str) or not value > 0):
            raise ValueError(f"{name} must be a number above 0, not {value!r}.")
