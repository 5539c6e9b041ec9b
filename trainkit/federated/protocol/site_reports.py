"""What a site tells the coordinator besides its update: its size, its scores and its privacy budget."""

import statistics
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from trainkit.runs.sites import RDP_ORDERS

CLAIM_CAP = 4  # times the median claim

MetricName = Annotated[str, Field(max_length=100)]
Total = Annotated[float, Field(ge=-1e30, le=1e30)]
Count = Annotated[float, Field(ge=1, le=1e15)]


class Scores(BaseModel):
    """The joint model's scores on the data that a site holds back."""

    model_config = ConfigDict(allow_inf_nan=False)

    weights_sha256: str = Field(max_length=64)
    examples: int = Field(ge=1, lt=10**12)  # that the site trains on
    epsilon: float | None = Field(None, ge=0)  # that it has spent
    sums: dict[MetricName, tuple[Total, Count]] = Field(max_length=20)


class BudgetReport(BaseModel):
    cost: list[Annotated[float, Field(ge=0, le=1e300)]] = Field(min_length=len(RDP_ORDERS), max_length=len(RDP_ORDERS))
    is_spent: bool


def capped_examples(claims: list[float], max_examples: int | None) -> list[float]:
    """The examples that each site counts for. Nobody can check a claim, so none may be far above the others."""
    return [min(claim, max_examples or CLAIM_CAP * statistics.median_low(claims)) for claim in claims]
