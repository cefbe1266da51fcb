"""These modules run the graph. Every use of Beam's private parts is among them."""
