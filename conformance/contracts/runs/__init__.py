"""The `runs` kind."""
