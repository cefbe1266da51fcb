from recordmill.schemas.steps import Resample, Temperature, Window  # noqa: F401
