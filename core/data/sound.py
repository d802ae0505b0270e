"""A sound file as a model's input."""

import io
import struct
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
import soxr

from ..config import limits
from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import Shape

_MOST_CHANNELS = 16  # A longer second axis holds features, such as a spectrogram's.
_FILTER_FRAMES = 4096  # What the resampler may read past the end of a cut.


def read(path: Path, name: str, shape: Shape, dtype: DType, how: Preprocessing, *, may_cut: bool) -> Array:
    """Rows of the input's batch, stacked: floats from -1 to 1, or 16-bit integers. A long recording gives several."""
    shape = shape[1:] if len(shape) > 2 else shape
    axes = [size for size in shape if size > 1]
    if len(axes) not in (1, 2) or (len(axes) == 2 and min(axes) > _MOST_CHANNELS):
        raise ArmpipeError(
            f"{path} is a waveform, but input {name} has shape {list(shape)}, not [N,T] or [N,C,T]. If the model "
            "takes features such as a spectrogram, compute them as in training and give them as a .npy file"
        )
    if not dtype.is_float and dtype is not DType.INT16:
        raise ArmpipeError(f"input {name} takes {dtype}, and sound is read as floats or int16; give a .npy file")
    if how.channels not in (None, "mono"):
        raise ArmpipeError(f"--channels {how.channels} is for images; for sound there is --channels mono")
    length, channels = max(axes), min(axes) if len(axes) == 2 else 1
    is_clip = not may_cut or (how.crop and not how.has_state)
    wave = _decoded(path, length if is_clip and how.crop else None, how)
    wave = wave.mean(1, keepdims=True) if how.channels else wave
    if wave.shape[1] != channels:
        has = f"{wave.shape[1]} channel{'s' * (wave.shape[1] > 1)}{' after --channels mono' * bool(how.channels)}"
        cure = "give --channels mono to average them" if channels == 1 else f"give recordings of {channels} channels"
        raise ArmpipeError(f"{path} has {has}, but input {name} takes {channels}; {cure}")
    whole, rest = divmod(len(wave), length)
    # Of a clip that is a little too long, the user may want another part than the start.
    is_cut = not is_clip and whole >= (1 if how.has_state else 2)
    if len(wave) != length and not is_cut and not how.crop:
        raise ArmpipeError(
            f"{path} is {len(wave)} samples long at {how.sample_rate} Hz, but input {name} takes {length}; "
            "give --crop to cut off the end, or to fill it with silence"
        )
    count = whole + bool(rest and how.crop) if is_cut else 1
    wave = np.pad(wave[: count * length], [(0, max(0, count * length - len(wave))), (0, 0)])
    if not dtype.is_float:
        wave = np.rint(wave * 32768).clip(-32768, 32767).astype(np.int16)
    wave = wave.reshape(count, length, channels)
    return (wave.swapaxes(1, 2) if axes[-1] == length else wave).reshape(count, *shape)


def _decoded(path: Path, length: int | None, how: Preprocessing) -> Array:
    """Frames by channels, at the stated rate: all, or enough for `length`."""
    try:
        with path.open("rb") as source, soundfile.SoundFile(_finished(source, path)) as file:
            rate = _required_rate(path, file.samplerate, how)
            frames = min(file.frames, length * file.samplerate // rate + _FILTER_FRAMES) if length else file.frames
            limits.SOUND.check(path, frames * file.channels * max(rate, file.samplerate) // file.samplerate)
            wave = file.read(frames, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, OSError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise ArmpipeError(f"{path} cannot be read as sound ({str(cause).rstrip('.')}); replace or remove it") from None
    if not len(wave):
        raise ArmpipeError(f"{path} holds no sound; replace or remove it")
    return np.asarray(wave if rate == file.samplerate else soxr.resample(wave, file.samplerate, rate))


def _finished(source: IO[bytes], path: Path) -> IO[bytes]:
    """A WAV file with the sizes that its recorder would have written last, had it not been switched off."""
    total, at, data = path.stat().st_size, 12, 0
    is_riff = source.read(4) == b"RIFF"
    while is_riff and at + 8 <= total:
        source.seek(at)
        kind, size = struct.unpack("<4sI", source.read(8))
        if data and kind.startswith((b"ID3", b"TAG")):
            break
        if data and not (kind.isascii() and kind.decode().isprintable() and at + 8 + size <= total):
            limits.SOUND.check(path, total // 8)  # No sample has more bytes.
            source.seek(0)
            mended = bytearray(source.read())
            struct.pack_into("<I", mended, 4, total - 8)
            struct.pack_into("<I", mended, data - 4, total - data)
            return io.BytesIO(mended)
        if data:
            break
        data, at = (at + 8) * (kind == b"data"), at + 8 + size + size % 2
    source.seek(0)
    return source


def _required_rate(path: Path, rate: int, how: Preprocessing) -> int:
    if not how.sample_rate:
        raise ArmpipeError(
            f"{path} is sampled at {rate} Hz, and a model does not say what rate it was trained on; "
            f"if it is that one, give --sample-rate {rate}"
        )
    if rate != how.sample_rate and not how.resample:
        raise ArmpipeError(
            f"{path} is sampled at {rate} Hz, but the model takes {how.sample_rate} Hz; give --resample to convert it"
        )
    return how.sample_rate
