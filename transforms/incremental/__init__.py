"""An incremental build converts each part of the input by itself, and takes from earlier builds what still holds."""
