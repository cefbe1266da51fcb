from recordmill.transforms.accounting.balance import unrelated_types  # noqa: F401
