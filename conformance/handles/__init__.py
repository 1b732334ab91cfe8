"""Handles on a store: in this process, in a child process, or in another language."""
