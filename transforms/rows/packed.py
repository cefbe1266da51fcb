from recordmill.transforms.rows.notes import FIRST_ROW, at_source  # noqa: F401
