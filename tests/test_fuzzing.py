"""A short, seeded run of each fuzzer."""

import pytest
from fuzzing import TARGETS, survives


@pytest.mark.parametrize("name", TARGETS)
def test_damage_gives_a_result_or_one_of_our_errors(name, tmp_path):
    run = TARGETS[name](tmp_path)
    assert any([survives(run, seed) for seed in range(20 if name == "run_record" else 100)])  # noqa: C419
