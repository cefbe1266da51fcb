"""A version's recipe is applied to new rows here, without Beam."""
