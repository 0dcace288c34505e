"""What people see: plain text, live progress and plots. Nothing here loads TensorFlow."""
