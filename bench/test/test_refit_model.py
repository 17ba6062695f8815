"""scripts/refit-model, on the host's FFT. $CONVPRIM_BUILD is the build folder."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("scipy")
ROOT, BUILD = Path(__file__).resolve().parents[2], Path(os.environ["CONVPRIM_BUILD"])
MODEL = ROOT / "src/fft/host.cpp"


def refit(report, output, model=MODEL):
    arguments = [model, report, "--build", BUILD, "--card", "host", "--output", output]
    return subprocess.run([sys.executable, ROOT / "scripts/refit-model", *arguments], capture_output=True, text=True)


@pytest.fixture
def report(tmp_path):
    """Of a machine on which everything takes 1.5 times its estimate."""
    path = tmp_path / "report.csv"
    options = ["--device=host", "--name=lenet_*", "--batch=2", "--kernel=fft.host", "--all-kernels", "--csv"]
    subprocess.run([BUILD / "bin/convprim_bench", *options, path], check=True)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(row | {"us": 1.5 * float(row["estimate_us"])} for row in rows)
    return path


def test_finds_the_constants_and_changes_nothing_else(report, tmp_path):
    result = refit(report, tmp_path / "model.cpp")
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.search(r"from ([\d.]+)% to ([\d.]+)%", result.stdout).groups())
    assert before == pytest.approx(50, abs=0.1) and after < 2
    old, new = MODEL.read_text(), (tmp_path / "model.cpp").read_text()
    assert old != new and re.sub(r"= [\d.]+", "", old) == re.sub(r"= [\d.]+", "", new)


def test_names_what_is_wrong(report, tmp_path):
    output, other = tmp_path / "model.cpp", tmp_path / "other.csv"
    other.write_text("name,us\nfirst,1\n")
    assert "lacks columns" in refit(other, output).stderr
    assert "absent.csv" in refit(tmp_path / "absent.csv", output).stderr
    assert "no constexpr double" in refit(report, output, ROOT / "src/core/solver.cpp").stderr
    assert "no time of a kernel" in refit(report, output, ROOT / "src/im2col/host.cpp").stderr
    assert not output.exists()
