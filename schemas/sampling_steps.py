from recordmill.schemas.steps import Resample, Window  # noqa: F401
