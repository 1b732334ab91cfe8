"""The attempt-count machine, which drives repair loops and retries. Start at `machine.py`."""
