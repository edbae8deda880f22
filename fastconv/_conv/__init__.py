"""Convolution, transposed convolution and their gradients."""
