"""Faulty retain ledgers and session ledger tables."""
