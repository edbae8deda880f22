"""Pooling calls large enough to be cut into many tasks, and one small call of each kind."""

from harness import pool

MID_SIZED = [
    pool(kind, shape, kernel, **options)
    for kind in ("max", "avg")
    for shape, kernel, options in [
        ((2, 24, 57, 61), 3, {"stride": 2, "padding": 1}),
        ((9, 17, 28, 28), 2, {}),
        ((1, 130, 19, 35), 3, {"stride": 1, "padding": 1}),
        ((1, 1, 301, 413), 3, {"stride": 2, "ceil_mode": True}),
        ((1, 3, 5, 9001), (2, 5), {"stride": (1, 3), "padding": "same"}),
        ((1, 5, 2001, 3), (4, 2), {"stride": 1, "padding": ((1, 2), (1, 0))}),
        ((2, 80, 13, 13), 11, {"stride": 1, "padding": 5}),
        ((3, 5, 67, 131), (2, 3), {"stride": (7, 5), "padding": 1, "ceil_mode": True}),
        ((5, 130, 7, 7), 7, {}),
        ((2, 3, 70, 150), (33, 17), {"padding": 4}),
        ((1, 1, 100_003), 4, {}),
        ((3, 24, 1001), 9, {"stride": 2, "padding": 4, "ceil_mode": True}),
        ((2, 3, 5000), 700, {"stride": 300}),
        ((1, 17, 13, 18, 21), 2, {"ceil_mode": True}),
        ((1, 1, 33, 37, 41), 3, {"stride": (1, 2, 1), "padding": 1}),
    ]
]
MID_SIZED += [
    pool("max", (2, 17, 41, 70), 3, stride=(1, 2), padding=1, dilation=(5, 2)),
    pool("max", (1, 24, 9, 12, 35), (2, 3, 2), stride=1, dilation=(3, 1, 9)),
    pool("avg", (2, 24, 35, 37), 3, stride=1, padding=1, count_include_pad=False),
    pool("avg", (2, 17, 36, 70), 5, stride=3, padding=2, ceil_mode=True, count_include_pad=False),
    pool("avg", (2, 17, 36, 70), 3, stride=2, padding=1, ceil_mode=True, divisor_override=7),
]
MID_SIZED += [
    pool(kind, shape, output_size)
    for kind in ("adaptive_max", "adaptive_avg")
    for shape, output_size in [
        ((9, 130, 7, 7), 1),
        ((1, 3, 97, 131), 1),
        ((2, 80, 13, 13), 6),
        ((2, 17, 56, 56), 7),
        ((2, 24, 5, 7), (12, 19)),
        ((1, 5, 40, 150), (None, 33)),
        ((2, 17, 3001), 100),
        ((1, 24, 11, 14, 19), (4, 1, 5)),
    ]
]

KINDS = [
    pool("max", (2, 19, 11, 37), 3, stride=2, padding=1),
    pool("max", (2, 3, 8, 34), 2),
    pool("max", (2, 5, 67), 3, stride=1, dilation=2),
    pool("max", (2, 3, 5, 6, 7), 2, ceil_mode=True),
    pool("avg", (2, 19, 11, 37), 3, stride=1, padding=1),
    pool("avg", (2, 3, 8, 34), 2),
    pool("avg", (2, 5, 167), 15, stride=1, padding=7, count_include_pad=False),
    pool("avg", (2, 3, 5, 6, 7), 3, stride=2, padding=1, ceil_mode=True),
    pool("adaptive_max", (2, 19, 11, 13), (4, 5)),
    pool("adaptive_max", (2, 19, 5, 7), 1),
    pool("adaptive_avg", (2, 19, 11, 13), (4, 5)),
    pool("adaptive_avg", (2, 19, 5, 7), 1),
]
