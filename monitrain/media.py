"""What `run.log` takes besides numbers, and its form for TensorBoard."""

import dataclasses
import io
import reprlib
import textwrap
import wave
from typing import Any

import numpy as np

from monitrain.errors import UsageError

_CHANNELS = (1, 3, 4)


@dataclasses.dataclass(frozen=True)
class Image:
    """An image, `[height, width]` or `[height, width, channels]`, or a batch of the latter.

    Floats run from 0 to 1 and integers from 0 to 255. Values outside are clipped.
    """

    pixels: Any

    def __post_init__(self) -> None:
        shape = np.shape(self.pixels)
        if not (len(shape) == 2 or (len(shape) in (3, 4) and shape[-1] in _CHANNELS)) or 0 in shape:
            raise UsageError(
                f"An Image is [height, width], or ends in 1, 3 or 4 channels, but this one is "
                f"{list(shape)}. For a batch of grey images, pass images[..., None]."
            )

    def summary(self, tag: str) -> Any:
        from tensorboard.plugins.image.metadata import create_summary_metadata
        from tensorboard.util.encoder import encode_png

        pixels = np.atleast_3d(self.pixels)
        pixels = pixels if pixels.dtype.kind in "iu" else np.nan_to_num(pixels * 255.0).round()
        batch = pixels.clip(0, 255).astype(np.uint8).reshape(-1, *pixels.shape[-3:])
        _, height, width, _ = batch.shape
        parts = [b"%d" % width, b"%d" % height, *map(encode_png, batch)]
        return _tensor_summary(tag, parts, create_summary_metadata(None, None))


@dataclasses.dataclass(frozen=True)
class Audio:
    """Samples from -1 to 1, or 16-bit integers, as `[frames]` or `[frames, channels]`."""

    samples: Any
    sample_rate: int

    def __post_init__(self) -> None:
        shape = np.shape(self.samples)
        if len(shape) not in (1, 2) or shape[1:] > shape[:1] or 0 in shape:
            raise UsageError(f"Audio is [frames] or [frames, channels], not {list(shape)}.")
        if not self.sample_rate >= 1:
            raise UsageError(f"sample_rate={self.sample_rate!r} must be 1 or more.")

    def summary(self, tag: str) -> Any:
        from tensorboard.plugins.audio import metadata

        samples = np.asarray(self.samples)
        samples = samples if samples.dtype.kind in "iu" else np.nan_to_num(samples * 32767.0)
        frames, file = samples.clip(-32768, 32767).astype("<i2"), io.BytesIO()
        with wave.open(file, "wb") as out:
            channels = frames.size // len(frames)
            out.setparams((channels, 2, int(self.sample_rate), 0, "NONE", ""))
            out.writeframes(frames.tobytes())
        facts = metadata.create_summary_metadata(None, None, metadata.Encoding.Value("WAV"))
        return _tensor_summary(tag, [[file.getvalue(), b""]], facts)


@dataclasses.dataclass(frozen=True)
class _Text:
    text: str

    def summary(self, tag: str) -> Any:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # TensorBoard reads Markdown, in which an indented block is shown as it is.
        return text_pb(tag, textwrap.indent(self.text, "    ", lambda line: True))


@dataclasses.dataclass(frozen=True)
class _Histogram:
    values: np.ndarray

    def summary(self, tag: str) -> Any:
        from tensorboard.plugins.histogram.summary_v2 import histogram_pb

        finite = np.isfinite(self.values)
        summary = histogram_pb(tag, self.values[finite].astype(np.float64))
        if others := finite.size - finite.sum():  # No bucket holds them.
            summary.value.add(tag=f"{tag}/not_finite", simple_value=others)
        return summary


Media = Image | Audio | _Text | _Histogram


def as_loggable(name: str, value: Any) -> float | Media:
    """One number is a scalar, several are a histogram, and strings are text."""
    if isinstance(value, Image | Audio):
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, NotImplementedError):  # Unequal rows, or a graph's tensor.
        array = np.asarray(None)
    if array.dtype.kind in "biuf" or "float" in array.dtype.name:
        return float(array.item()) if array.size == 1 else _Histogram(array.copy())
    items = array.ravel().tolist()
    if all(isinstance(item, str | bytes) for item in items):
        lines = (each if isinstance(each, str) else each.decode(errors="replace") for each in items)
        return _Text("\n".join(lines))
    raise UsageError(
        f"{name!r} cannot be logged: it is {reprlib.repr(value)}. Log a number, an array of "
        "numbers, text, an mt.Image or an mt.Audio. A tensor must be fetched first."
    )


def _tensor_summary(tag: str, strings: list[Any], metadata: Any) -> Any:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.util.tensor_util import make_tensor_proto

    summary = Summary()
    summary.value.add(
        tag=tag, metadata=metadata, tensor=make_tensor_proto(np.array(strings, object))
    )
    return summary
