"""Encode and decode `tf.train.Example` and `SequenceExample` records, and the files that hold them."""
