from recordmill.transforms.accounting.counts import ENCODE, READ, UNITE, Stage, StageKind, source_read, transfer  # noqa: F401
