"""A dataset's folder holds versions. This package finds, compares, rolls back and prunes them."""
