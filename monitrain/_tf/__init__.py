"""The only package that touches private TensorFlow names. tests/_tf notices when one changes."""
