"""The `journal` kind."""
