"""A sound file as a model's input."""

from pathlib import Path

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


def read(path: Path, name: str, shape: Shape, dtype: DType, how: Preprocessing) -> Array:
    """One row of the input's batch: floats from -1 to 1, or 16-bit integers."""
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
    wave = _decoded(path, length, how)
    wave = wave.mean(1, keepdims=True) if how.channels else wave
    if wave.shape[1] != channels:
        has = f"{wave.shape[1]} channel{'s' * (wave.shape[1] > 1)}{' after --channels mono' * bool(how.channels)}"
        cure = "give --channels mono to average them" if channels == 1 else f"give recordings of {channels} channels"
        raise ArmpipeError(f"{path} has {has}, but input {name} takes {channels}; {cure}")
    if len(wave) != length and not how.crop:
        raise ArmpipeError(
            f"{path} is {len(wave)} samples long at {how.sample_rate} Hz, but input {name} takes {length}; "
            "give --crop to cut off the end, or to fill it with silence"
        )
    wave = np.pad(wave[:length], [(0, max(0, length - len(wave))), (0, 0)])
    if not dtype.is_float:
        wave = np.rint(wave * 32768).clip(-32768, 32767).astype(np.int16)
    return (wave.T if axes[-1] == length else wave).reshape(shape)


def _decoded(path: Path, length: int, how: Preprocessing) -> Array:
    """Frames by channels, at the stated rate."""
    try:
        with path.open("rb") as source, soundfile.SoundFile(source) as file:
            rate = _required_rate(path, file.samplerate, how)
            frames = min(file.frames, length * file.samplerate // rate + _FILTER_FRAMES) if how.crop else file.frames
            limits.SOUND.check(path, frames * file.channels * max(rate, file.samplerate) // file.samplerate)
            wave = file.read(frames, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, OSError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise ArmpipeError(f"{path} cannot be read as sound ({str(cause).rstrip('.')}); replace or remove it") from None
    return np.asarray(wave if rate == file.samplerate else soxr.resample(wave, file.samplerate, rate))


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
