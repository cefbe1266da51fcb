from recordmill.schemas.steps.preprocessing import *  # noqa: F403
