"""`python -m benchmarks.gpu`: a whole rehearsal, stages that go wrong, and the output folder."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import results, run, session
from benchmarks.gpu.stage_order import STAGES, shares
from export.kernels import tiles
from export.plan import isolated
from runtime import _core
from tests.support import commands

COMMAND = "benchmarks.gpu"
# Stands in for a stage. It saves one check, starts a process in a group of its own, and then ends
# as ENDINGS says.
SCRIPTED_STAGE = """
import json, os, pathlib, signal, subprocess, sys, time
stage = json.loads(sys.argv[1])
name, path = stage["name"], pathlib.Path(stage["output"], "results.json")
ending = json.loads(os.environ["ENDINGS"]).get(name)
found = json.loads(path.read_text())
status = "failed" if ending == "wrong" else "passed"
found["stages"][name]["checks"] = {"first": {"status": status, "detail": str(os.getpid())}}
path.write_text(json.dumps(found))
pathlib.Path(stage["work"], "child.log").write_text("words of a child")
path.with_name(".0123456789ab.partial").touch()
subprocess.Popen(["sleep", "600"], process_group=0)
print("words of", name, flush=True)
if ending == "crash":
    os.abort()
if ending in ("SIGINT", "SIGTERM"):
    os.kill(os.getppid(), getattr(signal, ending))
if ending in ("SIGINT", "SIGTERM", "hang"):
    time.sleep(600)
"""


def rehearse(folder, *flags):
    return commands.run(COMMAND, "--rehearse", "--threads=1", "--output", folder, *flags)


def statuses(folder):
    return {name: stage["status"] for name, stage in results.load(folder)["stages"].items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_rehearsal_runs_every_stage_and_races_with_the_tiles_in_the_folder(tmp_path):
    ours, table = tiles.TABLE.read_bytes(), tmp_path / "tiles.json"
    first = rehearse(tmp_path, "--stages", *list(STAGES)[:-1])
    assert first.status == 0, first.out + first.err
    log = (tmp_path / "tune.log").read_text()
    assert "new settings" in log and "wrong result" not in log and "skipping" not in log
    # A rehearsal's winners are a matter of chance, so one setting is made to differ for certain.
    tuned = json.loads(table.read_text())
    assert {arch: set(entries) for arch, entries in tuned.items()} == {
        arch: set(entries) for arch, entries in json.loads(ours).items()
    }
    for rows in ("few_rows", "many_rows"):
        tuned["sm_90"]["tokens-640-causal"][rows]["embed"] |= {"tokens": 32, "warps": 4}
    table.write_text(tiles.table_text(tuned))
    second = rehearse(tmp_path, "--stages", "race-again")
    assert second.status == 0, second.out + second.err

    assert statuses(tmp_path) == dict.fromkeys(STAGES, "passed") | {"sanitizer": "not run"}
    stages = results.load(tmp_path)["stages"]
    assert (
        "interpreter, relative error" in stages["parity"]["checks"]["dit.kernels, tiny"]["detail"]
    )
    assert b"mean step" in (tmp_path / "checks.log").read_bytes(), "the sanitizer's rollout ran"
    for name, tokens, contenders in [("race", 64, 3), ("race-again", 32, 2)]:
        assert stages[name]["kernels"]["tiny"]["embed"]["tokens"] == tokens
        rows = stages[name]["race"]["rows"]
        assert len(rows) == contenders and all(row["error"] < 5e-3 for row in rows)
    files = contents(tmp_path)
    assert len(files) <= 8 and all(b"rehearsal" in text for text in files.values())
    assert b"_ms" not in files["results.json"] and b"per_s" not in files["results.json"]
    assert second.out.encode() == files["report.md"]
    assert tiles.TABLE.read_bytes() == ours


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(run, "COMMAND", [sys.executable, "-c", SCRIPTED_STAGE])
    monkeypatch.setattr(run, "SECOND_CTRL_C_SECONDS", 0)
    monkeypatch.setenv("ENDINGS", "{}")
    return lambda **endings: monkeypatch.setenv("ENDINGS", json.dumps(endings))


def survivors(folder):
    """Of the sessions of the scripted stages."""
    stages = results.load(folder)["stages"].values()
    leaders = [int(stage["checks"]["first"]["detail"]) for stage in stages if "checks" in stage]
    return set().union(*map(session.members, leaders))


@pytest.mark.parametrize(
    ("ending", "status", "detail"),
    [
        ("crash", "failed", "crashed (Aborted; its last output: words of repeats)"),
        ("wrong", "failed", "1 of 1 checks failed"),
        ("SIGINT", "did not finish", "interrupted"),
    ],
)
def test_a_stage_that_goes_wrong_costs_only_itself(ending, status, detail, scripted, tmp_path):
    scripted(repeats=ending)
    ended = rehearse(tmp_path)
    assert ended.status == 1 and f"error: repeats {status};" in ended.err
    assert statuses(tmp_path) == dict.fromkeys(STAGES, "passed") | {"repeats": status}
    assert detail in ended.out and "| repeats | first |" in ended.out
    assert "words of a child" in (tmp_path / "checks.log").read_text()
    assert not survivors(tmp_path)
    assert set(contents(tmp_path)) == {"results.json", "report.md"} | {
        stage.log for stage in STAGES.values()
    }


def test_a_stage_that_hangs_is_killed_at_its_limit(scripted, tmp_path):
    scripted(repeats="hang")
    # Its share is two seconds, and the race's half a minute.
    ended = rehearse(tmp_path, "--stages", "race", "repeats", "--minutes=0.5")
    assert statuses(tmp_path) == {"repeats": "did not finish", "race": "passed"}
    assert "give it longer with --stages repeats" in ended.out and not survivors(tmp_path)


def test_sigterm_ends_the_run_and_keeps_what_was_found(scripted, tmp_path):
    scripted(repeats="SIGTERM")
    assert rehearse(tmp_path).status == 143
    assert statuses(tmp_path) == {"parity": "passed", "repeats": "did not finish"}
    assert not survivors(tmp_path)


def test_a_stage_ends_its_session_when_the_run_is_killed():
    code = (
        "import subprocess, time; from benchmarks.gpu import session; session.end_with_parent();"
        "subprocess.Popen(['sleep', '600'], process_group=0); print(flush=True); time.sleep(600)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": isolated.environment()}
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as stage:
        try:
            stage.stdout.readline()
            assert len(session.members(stage.pid)) == 2
            stage.stdin.close()
            stage.wait(60)
            assert not session.members(stage.pid)
        finally:
            session.kill(stage.pid)


def test_a_tuner_that_is_named_gets_the_extra_time():
    assert shares(["tune", "race-again"], 1500, chosen=True) == {"tune": 1205, "race-again": 295}
    doubled = shares(list(STAGES), 1020, chosen=False)
    assert doubled == {name: 2 * stage.seconds for name, stage in STAGES.items()}


def test_the_default_limits_add_up_to_under_nine_minutes():
    assert sum(stage.seconds for stage in STAGES.values()) + session.ENDING_SECONDS < 9 * 60


def test_a_stage_alone_gets_all_the_time_and_keeps_the_others_results(scripted, tmp_path):
    assert rehearse(tmp_path).status == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = results.load(tmp_path)["stages"]
    assert rehearse(tmp_path, "--stages", "tune", "--minutes=100").status == 0
    after = results.load(tmp_path)["stages"]
    assert after.pop("tune")["limit"] > 2 * before.pop("tune")["limit"]
    assert after == before and (tmp_path / "notes.txt").read_text() == "mine"
    assert "words of parity" in (tmp_path / "checks.log").read_text()


def refused(folder, *flags):
    before = contents(folder)
    message = commands.refusal(COMMAND, "--rehearse", "--output", folder, *flags)
    assert contents(folder) == before
    return message


@pytest.mark.parametrize("name", ["thesis.tex", "results.json", "tiles.json"])
@pytest.mark.parametrize("text", ["words", "[]", '{"stages": {}}'])
def test_a_folder_with_the_users_files_is_refused(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert "holds other files" in refused(tmp_path, "--overwrite")
    assert "is a file" in commands.refusal(COMMAND, "--rehearse", "--output", tmp_path / name)


def test_earlier_results_are_replaced_only_on_request_and_never_mixed(scripted, tmp_path):
    rehearse(tmp_path)
    assert "--overwrite" in refused(tmp_path)
    assert rehearse(tmp_path, "--overwrite").status == 0
    with results.claim(tmp_path, {"gpu": None}, rehearsal=True, may_replace=True):
        assert "another run" in refused(tmp_path, "--overwrite")
    results.save(tmp_path, results.load(tmp_path) | {"gpu": "NVIDIA L4", "rehearsal": False})
    assert "a run on the NVIDIA L4" in refused(tmp_path, "--overwrite")


@pytest.mark.skipif(_core.has_gpu(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_names_the_rehearsal_and_writes_nothing(tmp_path):
    assert "--rehearse" in commands.refusal(COMMAND, "--output", tmp_path / "new")
    assert not contents(tmp_path)
