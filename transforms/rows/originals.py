from recordmill.transforms.accounting.rejects import from_source  # noqa: F401
