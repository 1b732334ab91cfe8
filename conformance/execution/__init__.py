"""Running a case on a store instance, under a schedule if it has one."""
