from recordmill.transforms.runtime.monitor import LOGGER, log_warnings  # noqa: F401
