"""The wheel, built from the sdist, works in a fresh environment outside the checkout with no extra."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.needs import ROOT


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "CHAINS", "CELERY"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(600)
def test_the_wheel_runs_the_main_job(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = (path for package in ("beatstore", "celery_chains") for path in (ROOT / package).rglob("*"))
    assert packaged == {str(p.relative_to(ROOT)) for p in sources if p.is_file() and "__pycache__" not in p.parts}
    assert {"celery_chains/py.typed", "beatstore/py.typed", "beatstore/migrations/env.py"} <= packaged

    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", wheel, cwd=tmp_path)
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = run(python, "demo.py", cwd=examples)
    assert all(outcome in printed for outcome in ("succeeded", "failed", "discarded"))
    assert "doctor" in run(python, "-m", "celery", "chains", "--help", cwd=tmp_path)
