from recordmill.transforms.rows.cells.convert import cast_exactly  # noqa: F401
