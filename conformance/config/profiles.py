"""How much work each profile plans. The clock never changes a plan."""

import attrs


@attrs.frozen(kw_only=True)
class Profile:
    name: str
    # A store that outlives its handles gets half: it has process, crash and fault checks too.
    sequence_count: int = 80
    stress_count: int = 100
    random_race_count: int = 50
    machine_program_count: int = 30
    # If set, a scenario gets only this many schedules. A clause's own example gets them all.
    max_schedule_count: int | None = None
    # How many scenarios of each pair of methods are raced across processes. `None` is all.
    process_scenario_count: int | None = 3
    # How many schedules of two preemptions, or of three actors, a claim or sweep scenario gets.
    deep_count: int = 16
    # How many schedules wait for a claim to expire, on a store that needs real time.
    real_time_schedule_count: int = 240
    # How many writes are traced for one that takes another path, such as a compaction.
    aging_write_count: int = 1030
    # How many later rows or claims the first must outlast: past 10,000 and 10 * 1,024.
    capacity_row_count: int = 10_300
    preemptions: int = 1
    loop_rounds: int = 4
    rows: tuple[int, ...] = ()
    # Limits only how small a failure gets.
    shrink_seconds: float = 15


PROFILES = {
    profile.name: profile
    for profile in [
        Profile(
            name="quick",
            sequence_count=12,
            stress_count=15,
            random_race_count=10,
            machine_program_count=5,
            max_schedule_count=2,
            process_scenario_count=1,
            deep_count=0,
            real_time_schedule_count=40,
            aging_write_count=0,
            capacity_row_count=0,
            loop_rounds=2,
        ),
        Profile(name="default"),
        Profile(
            name="thorough",
            sequence_count=1500,
            stress_count=2000,
            random_race_count=1500,
            machine_program_count=500,
            process_scenario_count=None,
            deep_count=400,
            real_time_schedule_count=2000,
            aging_write_count=10_010,
            preemptions=2,
            loop_rounds=8,
            # Past the bound-variable limits of SQLite, PostgreSQL, and Debian's SQLite.
            rows=(33_000, 66_000, 251_000),
            shrink_seconds=60,
        ),
    ]
}
