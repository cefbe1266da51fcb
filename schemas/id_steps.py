from recordmill.schemas.steps.tokenize import *  # noqa: F403
