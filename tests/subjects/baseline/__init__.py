"""Correct stores with overridable steps. A faulty store overrides a few lines of one."""
