"""Which of a GPU run's jobs have finished, and how. It is kept between commands."""

import json
from pathlib import Path

from tel_triton.bench import provenance
from tel_triton.bench.cli.errors import CommandError
from tel_triton.bench.results import Row

from .jobs import Job, Outcome
from .stages import Stage

FILE_NAME = "progress.json"


class Progress:
    """A plan, and the outcomes of its jobs so far. The methods take stages by name.

    Args:
        folder: The run's folder. If it has an earlier command's progress, that is read.
        plan: The stages, by name.
        device: The name of the GPU.

    Attributes:
        source: The hash of the package that is running.
        finished: By job, its "fault", its "seconds", and as "code" the source that it ran.

    Raises:
        CommandError: The earlier progress is from another device, whose times would not compare.
    """

    def __init__(self, folder: Path, plan: dict[str, Stage], device: str) -> None:
        self.path = folder / FILE_NAME
        self.plan = plan
        self.device = device
        self.source = provenance.source_hash()
        self.finished: dict[str, Row] = {}
        if self.path.exists():
            earlier = json.loads(self.path.read_text())
            if earlier["device"] != device:
                raise CommandError(
                    f"the archive is from {earlier['device']}; give {device} a folder of its own"
                )
            for job, outcome in earlier["finished"].items():
                # A damaged outcome raises here, and not after the first job.
                self.finished[job] = {
                    "fault": outcome["fault"],
                    "seconds": float(outcome["seconds"]),
                    "code": outcome["code"],
                }

    def record(self, outcome: Outcome) -> None:
        """Note that a job has finished."""
        self.finished[outcome.name] = {
            "fault": outcome.fault,
            "seconds": outcome.seconds,
            "code": self.source,
        }

    def save(self) -> None:
        """Write the progress to the run's folder."""
        self.path.write_text(json.dumps({"device": self.device, "finished": self.finished}))

    def reopen(self, stages: list[str]) -> None:
        """Forget outcomes, so that stages which are asked for by name run again.

        If these stages still have jobs left, the run is being carried on, so only the jobs that
        ran on other code are forgotten.
        """
        are_all_finished = not any(self.jobs_left(stage) for stage in stages)
        for stage in stages:
            for job, outcome in self._outcomes(stage).items():
                if are_all_finished or outcome["code"] != self.source:
                    del self.finished[job]

    def jobs_left(self, stage: str) -> list[Job]:
        """Return the stage's jobs that have no outcome yet."""
        return [job for job in self.plan[stage].jobs if job.name not in self.finished]

    def faults(self, stage: str) -> dict[str, str]:
        """Return the fault of each of the stage's failed jobs, by the job's name."""
        outcomes = self._outcomes(stage)
        return {job: outcome["fault"] for job, outcome in outcomes.items() if outcome["fault"]}

    def seconds(self, stage: str) -> float:
        """Return the total time of the stage's finished jobs."""
        return sum(outcome["seconds"] for outcome in self._outcomes(stage).values())

    def verdict(self, stage: str) -> str:
        """Describe the stage, as in "passed" or "FAILED 1 of 3, 2 of 3 left"."""
        planned = len(self.plan[stage].jobs)
        failed = len(self.faults(stage))
        left = len(self.jobs_left(stage))
        counts = []
        if failed:
            counts.append(f"FAILED {failed} of {planned}")
        if left:
            counts.append(f"{left} of {planned} left")
        verdict = ", ".join(counts) or "passed"

        if any(outcome["code"] != self.source for outcome in self._outcomes(stage).values()):
            verdict += " (the code has changed since)"
        return verdict

    def _outcomes(self, stage: str) -> dict[str, Row]:
        """The part of `finished` that belongs to the stage, in the plan's order."""
        names = [job.name for job in self.plan[stage].jobs]
        return {name: self.finished[name] for name in names if name in self.finished}
