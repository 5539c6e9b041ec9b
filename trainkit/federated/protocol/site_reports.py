"""The joint model's scores on the data that the sites hold back, as they report them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from trainkit.federated.rounds.job import Job
from trainkit.runs.sites import pooled

Total = Annotated[float, Field(ge=-1e30, le=1e30)]
Count = Annotated[float, Field(ge=1, le=1e15)]


class Scores(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    weights_sha256: str = Field(max_length=64)
    examples: int = Field(ge=1, lt=10**12)  # that the site trains on
    epsilon: float | None = Field(None, ge=0)  # that it has spent
    sums: dict[Literal["val_loss", "val_acc", "val_mae", "val_wer"], tuple[Total, Count]]


def record_scores(job: Job, site: str, scores: Scores) -> None:
    """Store a site's scores of the current weights. The metrics get the same over all sites that have reported."""
    if scores.weights_sha256 != (current := job.job_state).sha256:
        return
    job.sites.update(site, scores=scores.model_dump() | {"round": current.round})
    metrics = pooled(job.sites.scores_of(current.sha256))
    row = {f"sites_{name.removeprefix('val_')}": value for name, value in metrics.items()}
    if spent := [one["epsilon"] for one in job.sites.table() if one["epsilon"] is not None]:
        row["epsilon"] = max(spent)
    job.run.append([{"step": current.round, "t": round(job.run.seconds, 3), **row}])
