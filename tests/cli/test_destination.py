import errno
from pathlib import Path

import pytest

from sc_cirrl.cli._destination import destination

NAMES = ["report.html", "errors.csv"]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


def write(folder, text, names=NAMES):
    for name in names:
        (folder / name).write_text(text)


def test_other_files_stay_also_those_saved_during_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "mine", ["screen.h5ad", "model.h5ad", "report.html"])
    identity = tmp_path.stat().st_ino
    with destination(Path(), NAMES, [Path("screen.h5ad"), Path("model.h5ad")], overwrite=True) as draft:
        write(draft, "new")
        write(tmp_path, "mine", ["notes.txt"])
        assert (tmp_path / "report.html").read_text() == "mine"
    mine = dict.fromkeys(["screen.h5ad", "model.h5ad", "notes.txt"], "mine")
    assert contents(tmp_path) == mine | dict.fromkeys(NAMES, "new")
    assert tmp_path.stat().st_ino == identity  # a mount point cannot be replaced


def test_an_earlier_result_without_a_successor_is_set_aside(tmp_path):
    write(tmp_path, "old")
    with destination(tmp_path, NAMES, [], overwrite=True) as draft:
        write(draft, "new", ["report.html"])
    assert not (tmp_path / "errors.csv").exists()
    (aside,) = tmp_path.glob("before-*")
    assert contents(aside) == {"errors.csv": "old"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_runs_neither_erase_nor_mix_with_each_other(tmp_path, overwrite):
    with pytest.raises(ValueError, match="another run") as refusal, destination(tmp_path, NAMES, [], overwrite) as slow:
        write(slow, "slow")
        with destination(tmp_path, NAMES, [], overwrite) as quick:
            write(quick, "quick", ["report.html"])
    (kept,) = tmp_path.glob("run-*")
    assert str(kept) in str(refusal.value)
    assert contents(kept) == dict.fromkeys(NAMES, "slow")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", kept.name]
    assert (tmp_path / "report.html").read_text() == "quick"


def test_a_failed_run_leaves_no_trace(tmp_path):
    with pytest.raises(KeyboardInterrupt), destination(tmp_path / "a" / "b", NAMES, [], overwrite=False) as draft:
        write(draft, "half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("out", "inputs", "overwrite", "message"),
    [
        (".", [], False, "--overwrite"),
        (".", ["report.html"], True, "would change the input"),
        ("a.zarr/out", ["a.zarr"], True, "would change the input"),
        ("report.html/out", [], True, "Cannot write"),
    ],
)
def test_refusals_come_before_the_work(tmp_path, out, inputs, overwrite, message):
    write(tmp_path, "mine", ["report.html"])
    (tmp_path / "a.zarr").mkdir()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        destination(tmp_path / out, NAMES, [tmp_path / name for name in inputs], overwrite).__enter__()
    assert contents(tmp_path) == before


def test_a_read_only_place_is_refused(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)  # permissions do not stop root
    with pytest.raises(ValueError, match="Read-only"):
        destination(tmp_path, NAMES, [], overwrite=False).__enter__()
