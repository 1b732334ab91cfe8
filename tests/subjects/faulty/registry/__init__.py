"""Faulty agent registries, and stores and ledgers that break a correct registry."""
