"""The enums of operations.pxd, for Python."""
