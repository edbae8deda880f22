"""The subcommands of ``fastconv``.

Each module has a one-line docstring, which is its help, ``add_arguments(parser)`` and ``run(arguments)``. All are
imported at every start, so they import anything heavy or optional inside ``run``.
"""
