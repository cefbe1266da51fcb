"""Writing a build's output: the order of the records, their shards, and the files of rejected and dropped rows."""
