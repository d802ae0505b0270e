"""Reading and replacing a build's folder.

The folder itself stays, with the user's files and any shell that is in it. A new build is written in full to a
draft folder inside it. One rename then marks the draft as ready, and only after that do its files move into place.
If the process dies before the rename the earlier build is untouched; if after, the next reader finishes the move.
"""

import itertools
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from ..config.recipe import FILE as RECIPE
from ..errors import ArmpipeError
from ..ir.ports import Port
from ..runtime.accuracy.parts import OutputPart
from ..runtime.methods import files_of
from .checksums import checksums, digest, first_change
from .manifest import REPORT, files_named, is_plain_name
from .schema import FORMAT, Report
from .upgrade import upgraded

_LOCK, _DRAFT, _READY = ".armpipe-lock", ".armpipe-draft", ".armpipe-ready"
_CLUTTER = {".DS_Store", ".gitignore", ".gitkeep", "Thumbs.db", "desktop.ini", "lost+found"}
_CLOCK_SECONDS = 2  # FAT, the coarsest file system, keeps times to this.


def read_report(folder: Path) -> Report:
    path = folder / REPORT
    try:
        report: Report = json.loads(path.read_bytes())
        if (version := report["format"]) > FORMAT:
            raise ArmpipeError(f"{path} has format {version}, and this armpipe reads {FORMAT}; upgrade armpipe")
        if not isinstance(report["files"], list) or not all(map(is_plain_name, report["files"])):
            raise ValueError("it lists files outside the folder")
        _check_subfolders(folder, report["files"])
    except (FileNotFoundError, NotADirectoryError):
        raise ArmpipeError(f"{folder} holds no build: it has no {REPORT}") from None
    except OSError as error:
        raise ArmpipeError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from None
    return report


def _subfolders(folder: Path, names: Iterable[str]) -> set[Path]:
    return {(folder / name).parent for name in names if "/" in name}


def _check_subfolders(folder: Path, names: Iterable[str]) -> None:
    """Files must not be written or deleted through a link, which may lead anywhere."""
    for path in sorted(_subfolders(folder, names)):
        if path.is_symlink() or (path.exists() and not path.is_dir()):
            raise ArmpipeError(f"{path} is in the way, as the build needs a real folder there; move it")


def _damaged(path: Path, error: Exception) -> ArmpipeError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
    return ArmpipeError(f"{path} is damaged, or not armpipe's ({cause}); compile again into an empty or new folder")


def read(folder: Path, shown: Callable[[Report], object]) -> tuple[Report, dict[str, bytes]]:
    """`shown` puts a report into words, and so meets any damage that a command would."""
    with locked(folder):
        report = read_report(folder)
        try:
            files = {name: (folder / name).read_bytes() for name in report["files"]}
            stored, report = report, cast(Report, upgraded(dict(report)))
            _check_references(report, files)
            shown(report)
            if change := first_change(stored, files):
                name, sign = change
                raise ArmpipeError(f"{folder / name} is damaged, or was edited ({sign}); restore it, or compile again")
        except OSError as error:
            cause = f"{Path(error.filename).name}: {error.strerror}"
            raise ArmpipeError(f"the build in {folder} is incomplete ({cause}); compile it again") from None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise _damaged(folder / REPORT, error) from None
    return report, files


def _check_references(report: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Look up what `run`, `emit` and `explain` will."""
    emitted = report["emitted"]
    texts = report["name"], *report.get("requirements", {}).values(), *(x for y in emitted.values() for x in y)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its name, its requirements or its emitted files are not text")
    if "methods" in report:
        for own in report["methods"].values():
            _check_references(own, files_of(own, files))
        return
    list(map(OutputPart.from_json, report["output_parts"]))
    partitions = [report["partitions"][step["partition"]] for step in report["steps"] if "op" not in step]
    for part in (report, *partitions):
        for entry in (*part["inputs"], *part["outputs"], *part.get("state", ())):
            Port.from_json(entry)
    for name in (*(partition["tosa"] for partition in partitions), *(name for _, name in files_named(report))):
        if not files[name] and name.endswith(".tosa"):
            raise ValueError(f"{name} is empty")
    if not report["target"] or len(report["results"]) != len(report["outputs"]) + len(report["state"]):
        raise ValueError("its target or its results are missing")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from a build, and finish a replacement that one of them left half done."""
    with ExitStack() as stack:
        if any(os.path.exists(folder / name) for name in (REPORT, _READY)):
            with suppress(OSError):  # A folder that cannot be written can still be read.
                stack.enter_context(_lock(folder))
            with _writing(folder):
                _move_into_place(folder)
        yield


def check_replaceable(folder: Path) -> None:
    """Refuse a folder that cannot be written, or that holds anything but an earlier build."""
    with _writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise ArmpipeError(f"cannot write {folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise ArmpipeError(f"cannot write {folder}: {nearest} is read-only")
        present = set(os.listdir(folder)) if nearest == folder else set()
        if REPORT in present:
            read_report(folder)
        elif _READY not in present and present - {_LOCK, _DRAFT, *_CLUTTER}:
            raise ArmpipeError(f"{folder} exists and is no build; choose an empty or new folder")


def write(folder: Path, report: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Put a build in place of the earlier one, which stays whole until the new one is complete."""
    if not os.path.exists(folder / _LOCK):  # A folder that is not ours is refused before a lock is put in it.
        check_replaceable(folder)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            _move_into_place(folder)
            check_replaceable(folder)
            _check_subfolders(folder, files)
            if theirs := sorted(name for name in files.keys() - _owned(folder) if os.path.lexists(folder / name)):
                raise ArmpipeError(f"{folder / theirs[0]} is in the way, and armpipe did not write it; move it")
            edited = _edited(folder)
            kept = {name: then for name, then in edited.items() if (folder / name).read_bytes() == files.get(name)}
            _set_aside(folder, edited.keys() - kept.keys())
            sums = checksums(report, files)
            sums["written"] |= kept
            listed = json.dumps({**report, "files": sorted(files), "checksums": sums}, indent=1).encode()
            draft = folder / _DRAFT
            shutil.rmtree(draft, ignore_errors=True)
            try:
                for path in (draft, *_subfolders(draft, files)):
                    path.mkdir()
                for name, content in {**files, REPORT: listed}.items():
                    with (draft / name).open("wb") as file:
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
                draft.rename(folder / _READY)
                _move_into_place(folder)
            finally:  # Also after Ctrl-C: back if the draft was not ready, and on to the end if it was.
                shutil.rmtree(draft, ignore_errors=True)
                _move_into_place(folder)


def _edited(folder: Path) -> dict[str, str]:
    """The build's files that are not as armpipe wrote them, each with the checksum that it had then."""
    if not (folder / REPORT).exists():
        return {}
    report: Mapping[str, Any] = read_report(folder)
    present = [name for name in report["files"] if (folder / name).is_file()]
    sums = report.get("checksums")
    if isinstance(sums, dict) and isinstance(written := sums.get("written"), dict):
        return {x: written.get(x, "") for x in present if digest((folder / x).read_bytes()) != written.get(x)}
    # Earlier releases kept no such checksums, but wrote the report last.
    latest = (folder / REPORT).stat().st_mtime + _CLOCK_SECONDS
    return {name: "" for name in present if (folder / name).stat().st_mtime > latest}


def _set_aside(folder: Path, edited: Collection[str]) -> None:
    """Make way for a new build. An edited recipe is often what it was made from, and a damaged file is why it was."""
    sums: Any = read_report(folder).get("checksums") if edited else None
    replaceable = {RECIPE, *(sums.get("files") or () if isinstance(sums, dict) else ())}
    if theirs := sorted(set(edited) - replaceable):
        raise ArmpipeError(
            f"{', '.join(str(folder / name) for name in theirs)}: changed since armpipe wrote it, and the new build "
            "would replace or delete it. Move it away, or delete it if you do not need it, or choose another folder"
        )
    for name in edited:
        copies = (folder / f"{name}.edited{number or ''}" for number in itertools.count())
        shutil.copyfile(folder / name, next(path for path in copies if not os.path.lexists(path)))


def _owned(folder: Path) -> set[str]:
    return set(read_report(folder)["files"]) if (folder / REPORT).exists() else set()


def _move_into_place(folder: Path) -> None:
    """Finish a replacement from any point in it. The report moves last, as the old one lists what must go."""
    ready = folder / _READY
    if (ready / REPORT).exists():
        new, old = _owned(ready), _owned(folder)
        _check_subfolders(folder, new)
        for name in old - new:
            (folder / name).unlink(missing_ok=True)
        for path in _subfolders(folder, old) - _subfolders(folder, new):
            if path.exists() and not any(path.iterdir()):
                path.rmdir()
        for path in _subfolders(folder, new):
            path.mkdir(exist_ok=True)
        for name in (*sorted(new), REPORT):
            if (ready / name).exists():
                (ready / name).replace(folder / name)
    if ready.exists():
        for path in (*ready.iterdir(), ready):
            path.rmdir()


def _lock(folder: Path) -> Any:
    from filelock import FileLock  # It imports asyncio, which --help need not wait for.

    return FileLock(folder.resolve() / _LOCK, is_singleton=True)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArmpipeError(f"cannot write {folder}: {error.strerror}") from None
