"""The `agents` kind."""
