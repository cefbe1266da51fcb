"""`statistics.json`. Each `approximate` list names the fields of the same object that are estimates."""

from pydantic import Field

from recordmill.schemas.manifest import Stored

QUANTILES = (0.01, 0.05, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9, 0.95, 0.99)


class Histogram(Stored):
    """Bin `i` counts the values from `edges[i]` up to `edges[i + 1]`. The last bin includes its upper edge."""

    edges: list[float]
    counts: list[int]


class Frequency(Stored):
    value: int | float | str
    count: int


class Distribution(Stored):
    """A summary of values. NaN and the infinities are counted separately, and left out of the other figures."""

    values: int = 0
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    deviation: float | None = None
    """The population standard deviation."""
    zeros: int | None = None
    nan: int | None = None
    positive_infinity: int | None = None
    negative_infinity: int | None = None
    quantiles: dict[str, int | float] | None = None
    histogram: Histogram | None = None
    distinct: int | None = None
    commonest: list[Frequency] | None = None
    mean_bytes: float | None = None
    """For strings and bytes, the mean size of a value."""
    approximate: list[str] = Field(default_factory=list)


class FeatureStatistics(Distribution):
    count: int
    """The records that have the feature."""
    missing: int
    """The records that leave it out."""
    defaulted: int = 0
    """The records in which `default` replaced it."""
    lengths: Distribution | None = None
    """For a list, its length in each record. For a feature list, its number of steps."""
    step_lengths: Distribution | None = None
    """For a feature list whose steps vary in length, the number of values in each step."""


class TokenStatistics(Stored):
    """A tokenized column before truncation, without start, end and pad tokens."""

    vocabulary: str
    max_length: int | None
    total: int
    longest: int
    mean_length: float
    truncated_share: float
    """The share of the texts that were truncated."""
    unknown_share: float
    """The share of the tokens that are unknown."""
    lengths: Distribution
    approximate: list[str] = Field(default_factory=list)


class SplitStatistics(Stored):
    records: int
    source_rows: int
    """The distinct source rows behind the records."""
    overlap: float | None = None
    """For a held-out split, the share of it whose used source values also occur in the training split."""
    features: dict[str, FeatureStatistics]
    tokenized: dict[str, TokenStatistics] = Field(default_factory=dict)
    approximate: list[str] = Field(default_factory=list)


class Statistics(Stored):
    splits: dict[str, SplitStatistics]
