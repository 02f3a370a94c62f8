"""What users saved with release 0.1.0 of the drop-in loads, and goes on to the numbers that the release gave."""

import pytest
from saved import archive, runs
from saved.archive import APEX
from saved_cases import CASES, OVER_RANKS


@pytest.mark.parametrize("form", ["state", "whole"])
@pytest.mark.parametrize("name", CASES)
def test_a_saved_file_goes_on_as_it_did(name, form, reference):
    archive.check(APEX, name, CASES[name], form)


def test_every_name_in_an_old_pickle_resolves():
    assert archive.unresolved(APEX) == []


def test_what_was_saved_in_a_process_group_goes_on_in_one(reference):
    with runs.process_group():
        for name, case in OVER_RANKS.items():
            for form in case.forms:
                archive.check(APEX, name, case, form)
