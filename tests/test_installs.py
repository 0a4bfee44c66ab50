"""Every documented way to install gives the same course: Makefile, conda and pip."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LIBRARIES = {"rtx", "standard"}
TOOLS = {"dev", "site"}
# So a new extra must reach every install, or be named above.
COURSE_EXTRAS = set(PROJECT["optional-dependencies"]) - LIBRARIES - TOOLS


def extras_in(command):
    (listed,) = re.findall(r"(?:\.|nbhelpers)\[([\w,]+)\]", command)
    return set(listed.split(","))


def pip_commands(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"pip (?:install|wheel) [^`\n]*\[[^`\n]*", text)


@pytest.mark.parametrize("library", ["rtx", "standard", "none"])
def test_make_installs_the_whole_course_pinned(library):
    dry_run = ["make", "--dry-run", "--always-make", "install", f"TENSORRT={library}"]
    script = subprocess.check_output([*dry_run, f"PYTHON={sys.executable}"], cwd=ROOT, text=True)
    (install,) = [line for line in script.splitlines() if " -e " in line]
    assert extras_in(install) == COURSE_EXTRAS | {"dev"} | ({library} & LIBRARIES)
    assert "-c constraints.txt" in install


def test_conda_installs_the_same_with_compilers():
    *packages, nested = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    assert extras_in(" ".join(nested["pip"])) == COURSE_EXTRAS | {"dev", "rtx"}
    assert "--constraint constraints.txt" in nested["pip"]
    assert {"c-compiler", "cxx-compiler"} <= set(packages)


def test_instructors_install_the_same_online_and_offline():
    online, pack, offline = pip_commands("instructors.md")
    for command in (online, pack, offline):
        assert extras_in(command) == COURSE_EXTRAS | {"rtx"}
    assert "-c constraints.txt" in online
    assert "-c constraints.txt" in pack
    assert "--no-index" in offline


def test_machines_with_their_own_tensorrt_get_the_rest():
    commands = pip_commands("machines.md")
    assert commands
    for command in commands:
        assert extras_in(command) == COURSE_EXTRAS
