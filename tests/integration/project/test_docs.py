"""The manual's samples run, its links lead somewhere, and the tests that it names exist."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from examples.rig.processes import ROOT
from tests.desk import KEY

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]
QUICKSTART = ROOT / "docs/quickstart-python.md"  # Its samples are two files, so it has a test of its own.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def samples(page):
    return "" if page == QUICKSTART else "\n\n".join(blocks(page, "python"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if samples(page)], ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path):
    (tmp_path / "sample.py").write_text(code := samples(page))
    command = ["-m", "pytest", "sample.py"] if "def test_" in code else ["sample.py"]
    env = os.environ | {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": "memory://"}
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_quickstart_prints_what_it_shows(tmp_path):
    for name, code in zip(("desk.py", "try_desk.py"), blocks(QUICKSTART, "python"), strict=True):
        (tmp_path / name).write_text(code)
    done = subprocess.run([sys.executable, "try_desk.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, [done.stdout]) == (0, blocks(QUICKSTART, "text")), done.stderr


@pytest.mark.parametrize(("language", "parse"), [("json", json.loads), ("toml", tomllib.loads)])
def test_the_configurations_parse(language, parse):
    pages = [ROOT / name for name in ("README.md", "docs/quickstart-host.md", "docs/wrap.md")]
    configurations = [block for page in pages for block in blocks(page, language)]
    assert configurations and all(parse(block) for block in configurations)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_each_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "SECURITY.md").read_text()))
    files = (path for path in ROOT.glob("tests/**/test_*.py") if "node_modules" not in path.parts)
    assert named and named <= {name for path in files for name in re.findall(r"def (test_\w+)", path.read_text())}
