"""Choosing C and the kernel: by a grid search whose fits share their work, or by gradients."""
