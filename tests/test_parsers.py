"""The parsers that we wrote, fuzzed for minutes. `cargo test` runs a short seeded part of the same."""

import shutil

import pytest

from harness import sh
from harness.support import REPOSITORY, install

pytestmark = [pytest.mark.long, pytest.mark.timeout(0)]


@pytest.mark.parametrize("parser", ["sources", "settings", "tables", "listings", "journals", "control_messages"])
def test_no_input_breaks_a_parser(pytestconfig, parser):
    seconds, seed = pytestconfig.getoption("--fuzz-seconds"), pytestconfig.getoption("--seed")
    settings = f"LAKEMOUNT_FUZZ_SECONDS={seconds} LAKEMOUNT_FUZZ_SEED={seed}"
    said = sh(f"{settings} timeout {seconds + 900} cargo test --quiet --lib fuzz_{parser} -- --nocapture", REPOSITORY)
    print(said)
    assert " 1 passed" in said


def test_dependencies_have_known_licences_and_one_version_each():
    if not shutil.which("cargo-deny"):
        install("need_crate cargo-deny 0.22.3")
    assert "licenses ok" in sh("cargo deny check licenses bans sources", REPOSITORY)
