"""Running steps fast. Nothing is imported here, as `kernels` must load before TensorFlow."""
