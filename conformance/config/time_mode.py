"""How the kit advances a store's time."""

import enum


class TimeMode(enum.StrEnum):
    VIRTUAL = "virtual time"
    REAL = "real time"
    PATCHED = "a moved process clock"
