"""The benchmark of single kernels, with no GPU."""

import json
import subprocess
import sys


def rehearse(*command):
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "wrong result" not in done.stderr and "skipping" not in done.stderr
    return json.loads(done.stdout)


def test_the_benchmark_rehearses_without_reporting_times():
    report = rehearse("benchmarks.kernels", "--rehearse", "--json")
    assert report["gpu"] is None and len(report["results"]) == 4
    for result in report["results"]:
        assert result["triton_us"] is None and set(result["library_us"].values()) == {None}
