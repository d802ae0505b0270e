"""Loading the programs of a .pt2 file."""

import errno
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from ..errors import ArmpipeError
from . import HOW_TO_EXPORT, ONLY_METHOD, among
from .archive import NotAProgram, Unsafe, copy_plain_data, method_names, plain_examples


def programs_in(path: Path, chosen: Collection[str]) -> dict[str, ExportedProgram]:
    try:
        with warnings.catch_warnings(action="ignore"), _quiet(), zipfile.ZipFile(path) as source:
            return {name: _load_method(source, name) for name in among(method_names(source), chosen)}
    except NotAProgram as kind:
        raise ArmpipeError(f"{path} is no .pt2 file: it is {kind}; {HOW_TO_EXPORT}") from None
    except Unsafe as part:
        raise ArmpipeError(
            f"{path} holds {part}, and loading that could run any code. If you trust the file, "
            "load it with torch.export.load and give the program to armpipe.compile"
        ) from None
    except (ArmpipeError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise ArmpipeError(f"{path} is no .pt2 file that torch can load ({_cause(error)}); {HOW_TO_EXPORT}") from error


def _load_method(source: zipfile.ZipFile, name: str) -> ExportedProgram:
    with TemporaryFile() as copy:
        copy_plain_data(source, name, copy)
        copy.seek(0)
        exported = load_pt2(copy).exported_programs[ONLY_METHOD]
    exported._example_inputs = plain_examples(source, name)
    return exported


@contextmanager
def _quiet() -> Iterator[None]:
    """Torch logs the symbols that a graph no longer uses, and torchao the GPU kernels that it cannot load."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def _cause(error: BaseException) -> str:
    text = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
    if unknown := re.search(r"failed to resolve torch\.ops\.(\S+) to an operator", f"{error} {error.__cause__}"):
        return f"no installed plugin defines the operator {unknown[1]}"
    return text[:200] or type(error).__name__
