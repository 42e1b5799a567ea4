"""python -m benchmarks.files, at a tiny size."""

import json

from benchmarks.files import command as files
from benchmarks.files.sample_files import FORMS
from runtime.writers import SUFFIXES
from tests.support.commands import succeed


def test_it_covers_every_reader_and_writer_and_leaves_nothing(tmp_path):
    flags = ["--trajectories=2", "--gigabytes=0.005", "--runs=1", "--folder", tmp_path, "--json"]
    parts = ["--parts", "readers", "large_files", "writers"]
    report = json.loads(succeed("benchmarks.files", *flags, *parts).out)
    assert [row["reader"] for row in report["readers"]] == 2 * list(FORMS)
    assert [row["writer"] for row in report["writers"]] == 2 * list(SUFFIXES)
    assert all(row["contexts, ms"] > 0 for row in report["large_files"])
    assert len(files.markdown(report["writers"]).splitlines()) == 10
    assert not list(tmp_path.iterdir())
