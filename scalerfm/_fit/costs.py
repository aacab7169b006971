"""What a fit will take in memory, disk and time, known before it starts."""

from dataclasses import dataclass

from scalerfm._encoding import TrainingTable
from scalerfm._fit.footprint import Footprint
from scalerfm._runtime import Context, Workspace
from scalerfm._setup import FitOptions, Setup
from scalerfm_solvers._machine import warn


@dataclass(frozen=True)
class Estimate:
    """What `plan` returns."""

    rows: int
    coordinates: int
    solver: str
    posterior: str | None
    passes: int  # over every row
    on_disk: bool  # whether the encoded rows and their index are kept in scratch files
    memory_bytes: float  # of each process
    disk_bytes: float
    seconds: float  # on the cores, or the cards, that the fit would use

    def __str__(self) -> str:
        minutes = self.seconds / 60
        lines = {
            "rows": f"{self.rows:,}",
            "coordinates": f"{self.coordinates:,}",
            "solver": self.solver,
            "posterior": self.posterior or "none",
            "passes": f"about {self.passes}",
            "memory": f"about {self.memory_bytes / 1e9:,.1f} GB a process",
            "disk": f"about {self.disk_bytes / 1e9:,.1f} GB" if self.on_disk else "none",
            "time": f"about {minutes:,.0f} min" if minutes > 2 else f"about {self.seconds:.0f} s",
        }
        return "\n".join(f"{name:<13}{value}" for name, value in lines.items())


def estimate(
    table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
) -> Estimate:
    """This surveys the table, as a fit would."""
    setup = Setup.of(table, options, context)
    plan = setup.plan
    workload = setup.workload(context)
    footprint = Footprint.of(workload, workspace)
    if problem := footprint.lack_of_room(workspace):
        warn(problem)
    return Estimate(
        rows=workload.n_rows,
        coordinates=workload.width,
        solver=workload.solver,
        posterior=plan.posterior_name,
        passes=workload.passes,
        on_disk=footprint.on_disk,
        memory_bytes=footprint.memory_bytes,
        disk_bytes=footprint.disk_bytes,
        seconds=workload.seconds(workspace.runner.cores) * (1 + len(plan.folds)),
    )
