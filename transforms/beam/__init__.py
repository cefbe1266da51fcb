"""The Beam engine, and `WriteDataset`. No other package of `transforms` imports Beam."""
