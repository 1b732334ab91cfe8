"""How long a check is likely to take. Estimates are for display, and never change a plan."""

from pytest_sema.conformance.config.subject import StoreUnderTest

# The kit's own time for each checked call, and for each call in a race.
_SEQUENTIAL_OVERHEAD_S = 40e-6
_RACE_OVERHEAD_S = 200e-6
_EXAMPLE_CALL_COUNT = 150
_MACHINE_PROGRAM_CALL_COUNT = 60


def estimate_check_seconds(subject: StoreUnderTest, check_name: str) -> float:
    """From typical call counts and the latency that the probe saw. Accurate to a factor of two."""
    profile, capabilities = subject.settings.profile, subject.capabilities
    race_scale = 0.5 if profile.max_schedule_count else 10.0 ** (profile.preemptions - 1)
    process_scale = bool(capabilities.shared) * (profile.process_scenario_count or 10) / 3
    concurrent_counts = {
        "sequence": profile.sequence_count * (256 if capabilities.shared else 512),
        "schedules": race_scale * (12_000 if capabilities.shared else 8000),
        "processes": process_scale * 3000,
        "crashes": bool(capabilities.shared) * 1000,
        "stress": profile.stress_count * 35,
        "drawn-schedules": profile.random_race_count * 12,
    }
    serial_counts = {"volume": 4 * sum(profile.rows), "aged-schedules": profile.aging_write_count}
    latency_s = capabilities.call_seconds
    if check_name in concurrent_counts:
        overhead_s = _SEQUENTIAL_OVERHEAD_S if check_name == "sequence" else _RACE_OVERHEAD_S
        return concurrent_counts[check_name] * (
            overhead_s + latency_s / subject.get_concurrency([])
        )
    is_example = "." in check_name
    default = (
        _EXAMPLE_CALL_COUNT
        if is_example
        else profile.machine_program_count * _MACHINE_PROGRAM_CALL_COUNT
    )
    return serial_counts.get(check_name, default) * (_SEQUENTIAL_OVERHEAD_S + latency_s)
