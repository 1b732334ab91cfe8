"""What the user asked for, and what the probe learned of a store."""
