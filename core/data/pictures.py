"""An image file as a model's input, with the arithmetic of torchvision's Resize, CenterCrop, ToTensor and Normalize."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..config import limits
from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import Shape

_MODES = {"rgb": "RGB", "bgr": "RGB", "rgba": "RGBA", "grey": "L"}
_CURES = {1: "--channels grey", 3: "--channels rgb or --channels bgr", 4: "--channels rgba"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # Pillow starts other programs for some of the rest.


def read(path: Path, name: str, shape: Shape, dtype: DType, how: Preprocessing) -> Array:
    """One row of the input's batch."""
    if how.channels and how.channels not in _MODES:
        raise ArmpipeError(f"--channels {how.channels} is for sound; for images give {', '.join(_MODES)}")
    shape = shape[1:] if len(shape) == 4 else shape
    image = _decoded(path)
    is_last = len(shape) == 3 and shape[0] not in _CURES
    if shape[:-1] in ((), (1,)):  # A flattened image.
        channels, size = len(_MODES.get(how.channels or "", "")) or len(image.getbands()), None
    elif len(shape) == 2 or (len(shape) == 3 and shape[-is_last] in _CURES):
        channels, *size = (1, *shape) if len(shape) == 2 else (shape[2], *shape[:2]) if is_last else shape
    else:
        raise ArmpipeError(f"{path} is an image, but input {name} has shape {list(shape)}, not [N,C,H,W] or [N,H,W,C]")
    image = _resized(_with_channels(image, channels, how, path, name), how, path)
    height, width = size or (image.height, image.width)
    if how.crop:
        image = _cropped(image, height, width)
    if (image.height, image.width) != (height, width) or channels * height * width != math.prod(shape):
        is_now = f"is {image.height}x{image.width} (height x width){' after --resize' * bool(how.resize)}"
        cure = f"--resize {height}x{width} to stretch it, or --resize {max(height, width)} --crop to keep its shape"
        takes = f"{height}x{width}; give {cure}" if size else f"{math.prod(shape)} values; give --resize HxW"
        raise ArmpipeError(f"{path} {is_now}, but input {name} takes {takes}")
    pixels = np.asarray(image).reshape(height, width, channels)
    pixels = pixels[..., ::-1] if how.channels == "bgr" else pixels
    values = _normalised(pixels, dtype, how, name)
    return (values if is_last else values.transpose(2, 0, 1)).reshape(shape)


def _decoded(path: Path) -> Image.Image:
    """Upright, and in one of the modes L, RGB, RGBA, or F for 16 bits of grey on the scale of 8."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            limits.PIXELS.check(path, file.width * file.height)
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "it is empty, or of another format" if isinstance(error, UnidentifiedImageError) else error
        raise ArmpipeError(f"{path} cannot be read as an image ({cause}); replace or remove it") from None
    if image.mode.startswith("I;16"):
        return Image.fromarray(np.asarray(image, np.float32) / 257)
    if image.mode in ("I", "F"):
        raise ArmpipeError(f"{path} has pixels of no fixed range; save it as a PNG, or give its values as a .npy file")
    if image.has_transparency_data and (rgba := image.convert("RGBA")).getchannel("A").getextrema()[0] != 255:
        return rgba
    return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def _with_channels(image: Image.Image, wanted: int, how: Preprocessing, path: Path, name: str) -> Image.Image:
    has = len(image.getbands())
    if how.channels:
        mode = _MODES[how.channels]
        if len(mode) != wanted:
            raise ArmpipeError(
                f"--channels {how.channels} gives {len(mode)} channels, but input {name} takes {wanted}; "
                f"give {_CURES[wanted]}"
            )
        if image.mode == "F":
            return image if mode == "L" else Image.fromarray(np.rint(np.asarray(image)).astype(np.uint8)).convert(mode)
        return image.convert(mode)
    if (has, wanted) == (3, 4):  # An alpha that hides nothing.
        return image.convert("RGBA")
    if has != wanted:
        kind = {1: "1 channel (grey)", 3: "3 channels (RGB)", 4: "4 channels (RGBA)"}[has]
        raise ArmpipeError(f"{path} has {kind}, but input {name} takes {wanted}; give {_CURES[wanted]} to convert it")
    return image


def _resized(image: Image.Image, how: Preprocessing, path: Path) -> Image.Image:
    if not how.resize:
        return image
    if len(how.resize) == 2:
        height, width = how.resize
    else:
        height, width = (how.resize[0] * side // min(image.size) for side in (image.height, image.width))
    limits.PIXELS.check(f"{path}, once resized,", height * width)
    return image.resize((width, height), Image.Resampling[(how.interpolation or "bilinear").upper()])


def _cropped(image: Image.Image, height: int, width: int) -> Image.Image:
    """The middle, with black around an image that is too small."""
    spare = (image.width - width, image.height - height)
    left, top = (round(extra / 2) if extra >= 0 else -(-extra // 2) for extra in spare)
    return image.crop((left, top, left + width, top + height))


def _normalised(pixels: Array, dtype: DType, how: Preprocessing, name: str) -> Array:
    if how.coding and (dtype is not DType.UINT8 or how.mean or how.std):
        steps = _normalised(pixels, DType.FP32, replace(how, coding=None), name) / how.coding[0]
        return np.asarray((np.rint(steps) + how.coding[1]).clip(*dtype.limits), dtype.numpy)
    if not dtype.is_float:
        if how.mean or how.std:
            raise ArmpipeError(f"input {name} takes pixels as they are, as {dtype}; leave out --mean and --std")
        return np.rint(pixels).clip(0, 255).astype(np.uint8)
    if not how.mean and not how.std:
        raise ArmpipeError(
            f"input {name} takes floats, so say how the model was given its pixels, as (pixel / 255 - mean) / std: "
            "--mean 0 --std 1 for 0 to 1, or --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 for ImageNet's"
        )
    mean, std = np.array(how.mean or [0], np.float32), np.array(how.std or [1], np.float32)
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise ArmpipeError(f"--mean and --std need one number, or one for each of {pixels.shape[-1]} channels")
    return np.asarray((pixels.astype(np.float32) / 255 - mean) / std)
