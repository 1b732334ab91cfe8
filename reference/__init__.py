"""The runtime and its stores, written to be read."""
