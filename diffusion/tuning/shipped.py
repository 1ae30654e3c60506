"""The fitted Plans that come with the package."""

from pathlib import Path

from diffusion.checks import look_up
from diffusion.plan import Plan
from diffusion.plan_files import load_plan

FOLDER = Path(__file__).parent / "plans"  # <owner>/<model>/<calls>.npz


def shipped() -> dict[str, dict[int, Path]]:
    models: dict[str, dict[int, Path]] = {}
    for path in sorted(FOLDER.glob("*/*/*.npz"), key=lambda path: int(path.stem)):
        models.setdefault(path.parent.relative_to(FOLDER).as_posix(), {})[int(path.stem)] = path
    return models


def pretrained_plan(name: str, nfe: int) -> Plan:
    """The Plan of `nfe` calls that was fitted to the hub model `name`."""
    paths = look_up("model with shipped Plans", name, shipped())
    if nfe not in paths:
        raise ValueError(
            f"{name} has Plans of {', '.join(map(str, paths))} calls, but none of {nfe!r}. "
            "Fit one with diffusion.tune."
        )
    return load_plan(paths[nfe])
