"""The official conformance suite's scenarios for questions, against a protected server."""

import json
import subprocess

import pytest

from examples.rig.processes import ROOT, python
from tests.programs import node

SCENARIOS = """
    basic-elicitation basic-sampling basic-list-roots request-state multiple-input-requests multi-round
    missing-input-response non-tool-request result-type unsupported-methods tampered-state capability-check
    ignore-extra-params validate-input
"""


def conformance(*arguments, check=True):
    command = [node(), ROOT / "tests/js/node_modules/.bin/conformance", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=check, timeout=120).stdout


@pytest.fixture(scope="module")
def url():
    with python("tests.servers.conformance") as server:
        yield server.ready().url


def test_these_are_all_fourteen():
    assert conformance("list").count("- input-required-result-") == len(SCENARIOS.split()) == 14


@pytest.mark.parametrize("name", SCENARIOS.split())
def test_scenario(url, tmp_path, name):
    conformance("server", "--url", url, "--scenario", f"input-required-result-{name}", "-o", tmp_path)
    statuses = {check["status"] for check in json.loads(next(tmp_path.rglob("checks.json")).read_text())}
    # That scenario sends answers without a token, and warns because the guard drops them.
    assert statuses == ({"SUCCESS", "WARNING"} if name == "ignore-extra-params" else {"SUCCESS"})
