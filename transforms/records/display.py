"""Re-exports for modules that still import from here."""

from recordmill.transforms.records.decode.single import Record, parse_record
from recordmill.transforms.records.formatting import (
    Tokens,
    brief,
    describe_feature,
    image_kind,
    is_textual,
    listed,
    runs,
    stored_tokens,
)

__all__ = [
    "Record",
    "Tokens",
    "brief",
    "describe_feature",
    "image_kind",
    "is_textual",
    "listed",
    "parse_record",
    "runs",
    "stored_tokens",
]
