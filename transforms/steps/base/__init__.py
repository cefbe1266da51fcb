"""What every step builds on: the three base classes, the column scope, analyses, and the code that runs steps."""
