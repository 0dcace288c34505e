"""Research models beside stock at both oneDNN settings, PyTorch and the arithmetic limit."""
