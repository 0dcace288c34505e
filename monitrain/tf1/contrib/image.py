"""The projective transforms of `tf.contrib.image`.

A transform is the first eight entries of the 3x3 matrix that takes an output pixel's (x, y, 1) to
the place in the input that it is read from. Places outside the input read as zero.
"""

import functools
from typing import Any

import tensorflow as tf


def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """Transform a batch, one image, or one image without channels."""
    images = tf.convert_to_tensor(images)
    batch = _as_batch(images)
    moved = tf.raw_ops.ImageProjectiveTransformV2(
        images=batch,
        transforms=_rows(transforms, 8),
        output_shape=tf.shape(batch)[1:3] if output_shape is None else output_shape,
        interpolation=interpolation.upper(),
        name=name,
    )
    if output_shape is None:
        moved.set_shape(batch.shape)
    return {2: moved[0, :, :, 0], 3: moved[0], 4: moved}[images.shape.rank]


def rotate(
    images: Any, angles: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    """Turn anticlockwise about the centre, by radians."""
    size = tf.cast(tf.shape(_as_batch(tf.convert_to_tensor(images))), tf.float32)
    turns = angles_to_projective_transforms(angles, size[1], size[2])
    return transform(images, turns, interpolation, name=name)


def translate(
    images: Any, translations: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    """Move by [dx, dy] pixels."""
    shifts = translations_to_projective_transforms(translations)
    return transform(images, shifts, interpolation, name=name)


def angles_to_projective_transforms(
    angles: Any, image_height: Any, image_width: Any, name: str | None = None
) -> tf.Tensor:
    angles = _rows(angles, 1)[:, 0]
    cos, sin, zero = tf.cos(angles), tf.sin(angles), tf.zeros_like(angles)
    x, y = (image_width - 1) / 2, (image_height - 1) / 2
    entries = [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, zero, zero]
    return tf.stack(entries, 1, name)


def translations_to_projective_transforms(translations: Any, name: str | None = None) -> tf.Tensor:
    dx, dy = tf.unstack(_rows(translations, 2), axis=1)
    one, zero = tf.ones_like(dx), tf.zeros_like(dx)
    return tf.stack([one, zero, -dx, zero, one, -dy, zero, zero], 1, name)


def compose_transforms(*transforms: Any) -> tf.Tensor:
    """One transform that applies these in order."""
    matrices = map(flat_transforms_to_matrices, transforms)
    return matrices_to_flat_transforms(functools.reduce(tf.matmul, matrices))


def flat_transforms_to_matrices(transforms: Any) -> tf.Tensor:
    return tf.reshape(tf.pad(_rows(transforms, 8), [[0, 0], [0, 1]], constant_values=1), [-1, 3, 3])


def matrices_to_flat_transforms(transform_matrices: Any) -> tf.Tensor:
    entries = _rows(transform_matrices, 9)
    return entries[:, :8] / entries[:, 8:]


def _rows(values: Any, size: int) -> tf.Tensor:
    return tf.reshape(tf.convert_to_tensor(values, tf.float32), [-1, size])


def _as_batch(images: Any) -> tf.Tensor:
    if images.shape.rank not in (2, 3, 4):
        raise TypeError(f"Images must have 2, 3 or 4 axes, and have the shape {images.shape}.")
    if images.shape.rank == 2:
        return images[None, :, :, None]
    return images[None] if images.shape.rank == 3 else images
