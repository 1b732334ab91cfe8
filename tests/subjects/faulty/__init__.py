"""Faulty subjects, by store kind or component. `tests.support.catalog` imports every module."""
