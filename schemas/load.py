from recordmill.schemas.steps.load import *  # noqa: F403
