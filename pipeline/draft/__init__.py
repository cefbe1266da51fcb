"""`init`: a first spec from a look at the data. This is the one place that guesses; a build never does."""
