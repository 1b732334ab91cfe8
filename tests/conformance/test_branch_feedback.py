from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from pytest_sema.conformance.fuzzing.feedback import monitor_branches


def get_sign(number):
    return -1 if number < 0 else 1


def test_each_branch_is_reported_once_in_each_block():
    own_code = defaultdict(bool, {__file__: True})
    for _ in range(2):
        with ThreadPoolExecutor(1) as pool, monitor_branches(own_code) as features:
            feature_counts = []
            for number in (1, 2, -1, -2):
                pool.submit(get_sign, number).result()
                feature_counts.append(len(features))
        assert feature_counts == [2, 2, 3, 3]
