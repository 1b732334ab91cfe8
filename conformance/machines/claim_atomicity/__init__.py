"""The claim atomicity machine. Start at `machine.py`."""
