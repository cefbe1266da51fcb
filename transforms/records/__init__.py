"""This package knows the bytes of TFRecord files and of the messages in them."""
