"""Reading and replacing a build's folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ArmpipeError

FORMAT = 1
REPORT = "report.json"


def read_report(folder: Path) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads((folder / REPORT).read_bytes())
        version, _ = int(report["format"]), list(report["files"])
    except (OSError, ValueError, KeyError, TypeError):
        raise ArmpipeError(f"{folder} holds no build: it has no readable {REPORT} from armpipe") from None
    if version > FORMAT:
        raise ArmpipeError(f"{folder} is a build of format {version}, and this armpipe reads {FORMAT}; upgrade armpipe")
    return report


def read(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    report = read_report(folder)
    try:
        return report, {name: (folder / name).read_bytes() for name in report["files"]}
    except OSError as error:
        raise ArmpipeError(f"the build in {folder} is incomplete ({error}); compile it again") from None


def check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier build."""
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not (folder / REPORT).exists())):
        raise ArmpipeError(f"{folder} exists and is no build; choose an empty or new folder")


def write(folder: Path, report: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Put a build in place of the earlier one, which stays whole until the new one is complete."""
    folder = folder.resolve()
    check_replaceable(folder)
    earlier = {REPORT, *read_report(folder)["files"]} if (folder / REPORT).exists() else set()
    listed = {**report, "files": sorted(files)}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            if folder.exists():  # The user's own files stay.
                shutil.copytree(
                    folder,
                    new,
                    symlinks=True,
                    ignore=lambda where, _: earlier if where == str(folder) else (),
                    dirs_exist_ok=True,
                )
            for name, content in {**files, REPORT: json.dumps(listed, indent=1).encode()}.items():
                (new / name).write_bytes(content)
            if folder.exists():
                os.rename(folder, old)
            os.rename(new, folder)
    except OSError as error:
        raise ArmpipeError(f"cannot write {folder}: {error.strerror}") from None
