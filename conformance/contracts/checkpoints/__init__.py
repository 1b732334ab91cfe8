"""The `checkpoints` kind."""
