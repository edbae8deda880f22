"""The benchmarks behind ``fastconv bench``.

A case is a line of text (`cases`), from a table (`suites`) or drawn at random (`sweep`). An adapter turns it into
calls of one library (`libraries`, `engines`), which a process of its own times (`worker`). `measure` gives those
processes their turns, and `report` shows the outcome.
"""
