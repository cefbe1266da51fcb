"""A plan becomes a Beam graph here. No other package of `transforms` imports Beam."""
