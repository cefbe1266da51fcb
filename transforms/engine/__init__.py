"""A build as a list of phases, and the in-process engine. Nothing here imports Beam."""
