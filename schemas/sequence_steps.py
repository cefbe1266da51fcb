from recordmill.schemas.steps.sequences import *  # noqa: F403
