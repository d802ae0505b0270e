"""The files of a folder that hold samples."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import ArmpipeError
from . import rows, tensors
from .matching import natural


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


IMAGES = _suffixes("png apng jpg jpeg jpe jfif jif pjpeg pjp bmp dib gif webp tif tiff ppm pgm pbm pnm")
SOUNDS = _suffixes("wav wave flac mp3 ogg oga opus aif aiff aifc au snd caf w64 rf64")
# Samples that cannot be decoded here. To pass over them would be to use a part of the data without a word.
_UNREADABLE = _suffixes("heic heif avif jxl jp2 tga dng cr2 nef arw m4a aac wma amr 3gp webm")

# The first kind that is there is the data. Later ones may be its labels, or the model.
_KINDS = (IMAGES + SOUNDS, tensors.NUMPY, tensors.TORCH + tensors.SAFETENSORS, rows.SUFFIXES, rows.PLAIN)
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found")


def listed(folder: Path, ignored: Path | None = None) -> tuple[list[Path], list[str]]:
    """The files in order, and the subfolders if the files lie in those."""
    try:
        entries = [entry for entry in _entries(folder) if not (ignored and entry.resolve() == ignored.resolve())]
        loose, subfolders = [x for x in entries if not x.is_dir()], sorted(x.name for x in entries if x.is_dir())
        if arrays := _of_kind(loose, tensors.NUMPY):
            return arrays, []
        nested = [file for name in subfolders for file in _within(folder / name, {folder.resolve()})]
    except OSError as error:
        raise ArmpipeError(f"cannot read {error.filename}: {error.strerror}") from None
    if others := _of_kind(loose + nested, _UNREADABLE):
        raise ArmpipeError(f"armpipe cannot decode {others[0]}; convert such files to PNG or WAV, or remove them")
    for kind in _KINDS:
        outer, inner = _of_kind(loose, kind), _of_kind(nested, kind)
        if outer and inner:
            raise ArmpipeError(
                f"{folder} has samples both in subfolders, which are classes, and beside them, as {outer[0].name} is; "
                "move each into its class's subfolder, or give a folder without subfolders"
            )
        if outer or inner:
            return outer or inner, subfolders if inner else []
    has = f"it has only files such as {(loose + nested)[0].name}" if loose + nested else "it is empty"
    raise ArmpipeError(
        f"{folder} holds no samples: {has}. armpipe reads PNG, JPEG, BMP, GIF, WebP, TIFF and PPM images, "
        "and .wav, .flac, .mp3, .ogg, .csv, .npy, .npz, .pt and .safetensors files"
    )


def _entries(folder: Path) -> list[Path]:
    names = [name for name in os.listdir(folder) if not name.startswith(".") and name not in _CLUTTER]
    return [folder / name for name in sorted(names, key=lambda name: (natural(name), name))]


def _within(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for entry in _entries(folder):
            yield from _within(entry, above | {real}) if entry.is_dir() else [entry]


def _of_kind(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
