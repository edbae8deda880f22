"""The constants of operations.pxd, for Python."""
