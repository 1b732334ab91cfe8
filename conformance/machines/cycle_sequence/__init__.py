"""The cycle sequence machine."""
