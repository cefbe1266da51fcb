"""What the `load` step makes of a file: fetching it, and decoding images, audio and arrays."""
