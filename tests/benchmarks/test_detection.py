from tests.benchmarks.detection import measure_faults, sample_faults
from tests.support.catalog import STORE_FAULTS


def test_sampled_faults_are_detected_by_marker_on_two_seeds(request):
    in_memory_faults = [fault for fault in STORE_FAULTS if ".memory_stores." in fault.name]
    faults = sample_faults(in_memory_faults, 6)
    assert measure_faults(faults, 2, request.getfixturevalue) == 0
