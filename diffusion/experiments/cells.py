"""The cells of a sweep: every combination of its solvers, grids, budgets, options and seeds."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from diffusion.checks import check_count, check_name, look_up
from diffusion.experiments.samplers import CLIPS, TUNED, method_of
from diffusion.grids import GRIDS
from diffusion.schedules import Schedule
from diffusion.solvers.planning import MAX_CALLS

MAX_CELLS = 10_000


@dataclasses.dataclass(frozen=True)
class Cell:
    solver: str
    grid: str = ""  # empty for a method that has none
    nfe: int = 0  # 0 for a method that decides for itself
    seed: int = 0
    guidance: float = 1.0
    clip: str = "none"
    t_min: float | None = None
    t_max: float | None = None
    denoise_final: bool = False
    labels: str = ""  # a convention for running a discrete network in continuous time
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    published: float | None = dataclasses.field(default=None, compare=False)

    @property
    def ends(self) -> dict[str, Any]:
        """Where it starts and stops, as keywords."""
        return {"t_min": self.t_min, "t_max": self.t_max}

    @property
    def extent(self) -> dict[str, Any]:
        """The ends, and whether a last call goes on to σ = 0."""
        return self.ends | {"denoise_final": self.denoise_final}

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that decides this cell's samples."""
        own = {
            key: value for key, value in vars(self).items() if key not in ("options", "published")
        }
        return own | dict(self.options)


_ROW_KEYS = ("grid", "guidance", "clip", "t_min", "t_max", "denoise_final", "labels")


def plan_cells(
    sample: ConfigDict, solvers: tuple[Any, ...], schedule: Schedule, t_max: float | None
) -> list[Cell]:
    for name in ("solvers", "nfes", "grids", "guidance"):
        if not sample[name]:
            raise ValueError(f"sample.{name} is empty.")
    for nfe in sample.nfes:
        check_count("Each of sample.nfes", nfe, most=MAX_CALLS)
    check_count("sample.seed", sample.seed, least=0, most=2**31)
    check_count("sample.num_seeds", sample.num_seeds, most=1000)
    rows = [{"solver": row} if not isinstance(row, dict) else row for row in solvers]
    taken = {name for row in rows for name in method_of(row.get("solver")).options}
    for name in sample.options:
        if not taken:
            raise ValueError(f"None of these solvers takes options, such as {name!r}.")
        check_name("option of these solvers", name, sorted(taken))

    every = itertools.chain.from_iterable(_cells_of(row, sample, schedule, t_max) for row in rows)
    cells = list(itertools.islice(every, MAX_CELLS + 1))
    if not 0 < len(cells) <= MAX_CELLS:
        raise ValueError(f"A sweep needs 1 to {MAX_CELLS:,} cells. Change sample.nfes or solvers.")
    return list({repr(cell.settings): cell for cell in cells}.values())


def _cells_of(
    row: dict[str, Any], sample: ConfigDict, schedule: Schedule, t_max: float | None
) -> Iterator[Cell]:
    """A row's own settings win over the sweep's. It may also hold `nfe_range` and `published`."""
    method = method_of(row["solver"])
    for key in row:
        check_name(
            "setting", key, ["solver", "nfe", "nfe_range", "published", *_ROW_KEYS, *method.options]
        )
    low, high = row.get("nfe_range", (1, MAX_CALLS))
    budgets = [nfe for nfe in sample.nfes if low <= nfe <= high]
    gridded = method.budgeted and row["solver"] != TUNED
    axes = {
        "grid": sample.grids if gridded else ("",),
        "guidance": sample.guidance,
        "clip": sample.clip,
        "t_min": sample.t_min or None,
        "t_max": t_max,
        "denoise_final": sample.denoise_final,
        **{name: values for name, values in sample.options.items() if name in method.options},
        **{key: value for key, value in row.items() if key not in ("nfe_range", "published")},
        "nfe": row.get("nfe", budgets) if method.budgeted else (0,),
        "seed": range(sample.seed, sample.seed + sample.num_seeds),
    }
    choices = (v if isinstance(v, tuple | list | range) else (v,) for v in axes.values())
    for values in itertools.product(*choices):
        chosen: dict[str, Any] = dict(zip(axes, values, strict=True))
        options = {name: chosen.pop(name) for name in method.options if name in chosen}
        if chosen["grid"] == "default":
            chosen["grid"] = method.grid or schedule.grid
        if method.budgeted:
            check_count("nfe", chosen["nfe"], most=MAX_CALLS)
        if gridded:
            check_name("grid", chosen["grid"], ["default", *GRIDS])
        elif chosen["grid"]:
            raise ValueError(f"{row['solver']} chooses its own times, and takes no grid.")
        look_up("sample.clip", chosen["clip"], CLIPS)
        if not isinstance(chosen["guidance"], int | float):
            raise ValueError(f"sample.guidance must hold numbers, not {chosen['guidance']!r}.")
        chosen["guidance"] = float(chosen["guidance"])
        published = row.get("published")  # one figure, or one for each number of calls
        figure = published.get(chosen["nfe"]) if isinstance(published, dict) else published
        yield Cell(**chosen, options=options, published=figure)


def series_names(cells: list[Cell]) -> list[str]:
    """For each cell, its solver and whatever but the budget and seed sets it apart from others."""

    def varies(key: str, among: list[Cell]) -> bool:
        return len({repr(vars(cell)[key]) for cell in among}) > 1

    names = []
    shared = [key for key in _ROW_KEYS[1:] if varies(key, cells)]
    for cell in cells:
        shown = {key: vars(cell)[key] for key in shared} | dict(cell.options)
        details = [
            f"{key}={value}" for key, value in shown.items() if value not in (None, "", "none")
        ]
        names.append(" ".join(filter(None, [cell.solver, cell.grid, *details])))
    return names


def file_stem(series: str, cell: Cell, several_seeds: bool) -> str:
    parts = [series, f"nfe{cell.nfe}" * bool(cell.nfe), f"seed{cell.seed}" * several_seeds]
    return re.sub(r"[^\w.=+]+", "-", " ".join(filter(None, parts)))
