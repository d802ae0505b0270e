import errno
import itertools
import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from armpipe import ArmpipeError, Build
from armpipe.artifact import folder

EMPTY = {"format": 1, "target": "TOSA-1.0+INT", "name": "m", "operators": 0, "accuracy": None, "emitted": {}}
EMPTY |= {key: [] for key in ("inputs", "outputs", "state", "steps", "partitions", "results", "layers", "cpu_layers")}
EMPTY |= {"seconds": {"total": 0}}
forked = multiprocessing.get_context("fork").Process


def build(mark):
    return Build(EMPTY | {"mark": mark}, {name: mark.encode() * 1000 for name in ("a.tosa", "b.c", f"{mark}.h")})


def mark_of(path):
    """Which build a folder holds, once it is seen to be whole."""
    loaded = Build.load(path)
    assert loaded.files == build(loaded.report["mark"]).files
    return loaded.report["mark"]


def visible(path):
    return {file.name for file in path.iterdir()} - {".armpipe-lock"}


def fail_at(step, fault, patch):
    """Make the given one of the calls that change the disk go wrong."""
    count = itertools.count()

    def failing(real):
        return lambda *arguments, **keywords: fault() if next(count) == step else real(*arguments, **keywords)

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        patch(os, name, failing(getattr(os, name)))


def test_a_new_build_replaces_the_old_and_leaves_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build("old").save(".")
    Path("notes").mkdir()
    Path("notes/old.h").write_text("mine")
    build("new").save(".")
    assert mark_of(".") == "new"
    assert visible(Path()) == {"a.tosa", "b.c", "new.h", "report.json", "notes"}
    assert Path("notes/old.h").read_text() == "mine"


def test_a_users_file_in_the_way_is_not_overwritten(tmp_path):
    build("old").save(tmp_path)
    (tmp_path / "new.h").write_text("mine")
    with pytest.raises(ArmpipeError, match=r"new\.h is in the way"):
        build("new").save(tmp_path)
    assert (mark_of(tmp_path), (tmp_path / "new.h").read_text()) == ("old", "mine")


def killed_while_saving(path, step):
    fail_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
    build("new").save(path)


@pytest.mark.parametrize("earlier", [True, False])
def test_a_kill_at_any_step_leaves_one_whole_build(tmp_path, earlier):
    marks = []
    for step in range(14):
        path = tmp_path / str(step)
        if earlier:
            build("old").save(path)
        process = forked(target=killed_while_saving, args=(path, step))
        process.start()
        process.join()
        marks += [mark_of(path)] if earlier else []
        build("next").save(path)
        assert visible(path) == {*build("next").files, "report.json"}
    assert process.exitcode == 0  # The last ran to its end, so every step was tried.
    assert not earlier or (marks[0], marks[-1]) == ("old", "new")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("step", range(10))
def test_ctrl_c_or_a_full_disk_leaves_one_whole_build_and_nothing_else(tmp_path, monkeypatch, error, step):
    def fault():
        raise error

    build("old").save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, ArmpipeError)):
        fail_at(step, fault, patch.setattr)
        build("new").save(tmp_path)
    left = visible(tmp_path)
    assert left == {*build(mark_of(tmp_path)).files, "report.json"}
    assert mark_of(tmp_path) == ("old" if step < 5 else "new")


def save_and_load(path, mark):
    for _ in range(10):
        build(mark).save(path)
        mark_of(path)


def test_several_compiles_can_write_one_folder_at_once(tmp_path):
    processes = [forked(target=save_and_load, args=(tmp_path / "out", mark)) for mark in ("one", "two", "three")]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert visible(tmp_path / "out") == {*build(mark_of(tmp_path / "out")).files, "report.json"}


def test_what_is_no_build_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for path, message in [("", "is no build"), ("thesis.txt", "not a folder"), ("thesis.txt/out", "not a folder")]:
        with pytest.raises(ArmpipeError, match=message):
            build("new").save(tmp_path / path)
    with pytest.raises(ArmpipeError, match="holds no build"):
        Build.load(tmp_path)
    assert os.listdir(tmp_path) == ["thesis.txt"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_build_can_be_read_but_not_replaced(tmp_path):
    build("old").save(tmp_path)
    tmp_path.chmod(0o555)
    assert mark_of(tmp_path) == "old"
    with pytest.raises(ArmpipeError, match="read-only"):
        folder.check_replaceable(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "fil', "is damaged"),
        ("[]", "is damaged"),
        ('{"tests": 3}', "not armpipe's"),
        ('{"format": 1, "files": ["../thesis.txt"]}', "outside the folder"),
        ('{"format": 99}', "format 99.*upgrade"),
    ],
)
def test_a_bad_report_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    for action in (Build.load, build("new").save):
        with pytest.raises(ArmpipeError, match=rf"report\.json.*{message}"):
            action(tmp_path)
    assert (tmp_path / "report.json").read_text() == text


def test_a_missing_file_or_key_is_named_and_a_new_compile_mends_it(tmp_path):
    build("old").save(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    del report["steps"]
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(ArmpipeError, match="lacks 'steps'"):
        Build.load(tmp_path)
    (tmp_path / "a.tosa").unlink()
    with pytest.raises(ArmpipeError, match=r"incomplete \(a\.tosa"):
        Build.load(tmp_path)
    build("new").save(tmp_path)
    assert mark_of(tmp_path) == "new"


def nested(mark):
    return Build(EMPTY | {"mark": mark}, dict.fromkeys(("both/a.c", f"both/{mark}.c", f"{mark}/b.c"), mark.encode()))


def killed_while_saving_nested(path, step):
    fail_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
    nested("new").save(path)


def test_sub_folders_are_replaced_whole_and_keep_the_users_files(tmp_path):
    for step in range(18):
        path = tmp_path / str(step)
        nested("old").save(path)
        (path / "both/mine.c").write_text("mine")
        process = forked(target=killed_while_saving_nested, args=(path, step))
        process.start()
        process.join()
        loaded = Build.load(path)
        assert loaded.files == nested(loaded.report["mark"]).files
        build("next").save(path)
        assert visible(path) == {*build("next").files, "report.json", "both"}
        assert os.listdir(path / "both") == ["mine.c"]
    assert process.exitcode == 0


@pytest.mark.parametrize("link", ["old", "new"])
def test_nothing_is_written_or_deleted_through_a_link(tmp_path, link):
    nested("old").save(tmp_path / "out")
    (tmp_path / "out/old").rename(tmp_path / "elsewhere")
    (tmp_path / "out" / link).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ArmpipeError, match=f"{link} is in the way"):
        nested("new").save(tmp_path / "out")
    assert (tmp_path / "elsewhere/b.c").read_text() == "old"
