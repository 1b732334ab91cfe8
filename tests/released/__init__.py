"""Compatibility with the release at commit c7532cf.

That commit's code and docs produced everything in `data/`. Never edit or regenerate those files:
a failure here means that a user's program or stored data would break.
"""
