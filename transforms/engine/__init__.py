"""A build as a list of phases, and the engine that runs such a list in this process. Nothing here imports Beam."""
