"""The checks: `planning` lists them, each yields cases, and `pipeline` runs and records those."""
