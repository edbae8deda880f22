"""The benchmarks behind ``fastconv bench``.

A case is a line of text (`cases`), from a table (`suites`) or drawn at random (`sweep`), with inputs from `data` and
`networks`. An adapter turns it into calls of one library (`libraries`, `filters`, `pytorch`, `engines`), which a
process of its own times (`worker`). `measure` gives those processes their turns, and `report` shows the outcome.
`models` does both for ONNX files, which `model_files` finds inputs for.
"""
