"""Fuzzing: the same commands, models and schedules, for as long as there is time."""
