from recordmill.schemas.steps.corpus import *  # noqa: F403
