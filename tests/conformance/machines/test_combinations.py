import itertools
import math

import pytest

from pytest_sema.conformance.machines.support.combinations import combine_pairwise


@pytest.mark.parametrize("sizes", [(1, 1), (2, 3), (2, 2, 2), (6, 4, 4, 3, 3, 3, 3, 4, 3, 3)])
def test_every_pair_of_values_is_covered_by_few_combinations(sizes):
    options = {f"option{index}": range(size) for index, size in enumerate(sizes)}
    combinations = combine_pairwise(**options)
    for first, second in itertools.combinations(options, 2):
        pairs = {(combination[first], combination[second]) for combination in combinations}
        assert pairs == set(itertools.product(options[first], options[second]))
    assert len(combinations) <= 2 * math.prod(sorted(sizes)[-2:])
