"""The TTL machine, which drives retain ledgers, claims and sweeps. Start at `machine.py`."""
