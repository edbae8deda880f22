"""Layers large enough to be cut into many tasks, with remainders in every tile, and small enough to run often."""

from harness import Layer

DENSE = [
    Layer(1, 24, 80, (37, 29), 3, padding=1),
    Layer(3, 17, 24, (23, 31), 3),
    Layer(1, 130, 80, (7, 7), 3, padding="same"),
    Layer(5, 80, 130, (5, 3), 3, padding=1),
    Layer(37, 16, 32, (6, 6), 3, padding=1),
    Layer(1, 5, 17, (4, 1301), 3, padding=1, padding_mode="reflect"),
    Layer(1, 17, 5, (701, 3), 3, padding="full"),
    Layer(2, 24, 17, (19, 27), 5, padding=2, padding_mode="circular"),
    Layer(2, 17, 33, (25, 21), 3, padding=2, dilation=2),
    Layer(1, 24, 24, (33, 38), 3, padding="same", dilation=(12, 5), padding_mode="symmetric"),
    Layer(1, 17, 24, (21, 30), 5, padding="causal", dilation=(2, 3), padding_mode="replicate"),
    Layer(2, 24, 20, (17, 19), (1, 7), padding=(0, 3)),
    Layer(2, 24, 20, (17, 19), (3, 1), padding=((2, 0), (0, 1))),
    Layer(1, 17, 24, (26, 27), (2, 4), padding="same"),
    Layer(1, 9, 17, (24, 29), 11, padding=5),
    Layer(3, 80, 17, (5, 6), (5, 6)),
]
STRIDED = [
    Layer(2, 24, 80, (29, 35), 3, 2, 1),
    Layer(1, 17, 24, (46, 40), 5, 2, "same", padding_mode="reflect"),
    Layer(2, 17, 33, (41, 57), 3, (1, 3), 2, (3, 2)),
    Layer(2, 17, 24, (61, 53), 3, (7, 5), 1),
    Layer(2, 24, 17, (30, 32), 4, 2, 3, 2, padding_mode="circular"),
    Layer(2, 3, 80, (67, 83), 8, 8),
]
FEW_CHANNELS = [
    Layer(9, 1, 32, (28, 28), 3, padding=1),
    Layer(1, 1, 1, (203, 331), (5, 7), padding="same", padding_mode="symmetric"),
    Layer(1, 3, 3, (67, 131), 3, padding=1, padding_mode="replicate"),
    Layer(2, 3, 24, (63, 71), 7, 2, 3),
    Layer(1, 3, 17, (99, 107), 11, 4, 2),
    Layer(2, 80, 1, (21, 37), 3, padding=1),
    Layer(1, 24, 3, (35, 67), 5, padding=2),
    Layer(1, 2, 3, (70, 90), (31, 17), padding="same"),
]
POINTWISE = [
    Layer(2, 130, 80, (13, 17), 1),
    Layer(1, 5, 3, (97, 101), 1),
    Layer(3, 80, 130, (15, 13), 1, 2),
    Layer(2, 24, 17, (19, 21), 1, padding=(1, 2), padding_mode="reflect"),
    Layer(7, 1100, 70, (1, 1), 1),
    Layer(1, 600, 270, (3, 5), 1),
    Layer(2, 48, 72, (14, 15), 1, groups=3),
]
GROUPED = [
    Layer(2, 80, 80, (19, 35), 3, padding=1, groups=80),
    Layer(1, 130, 130, (29, 31), 3, 2, 1, groups=130),
    Layer(2, 24, 24, (23, 27), 7, padding=3, groups=24, padding_mode="reflect"),
    Layer(1, 17, 17, (33, 70), 5, (1, 2), "same", 3, groups=17),
    Layer(1, 3, 3, (61, 300), 11, padding=5, groups=3),
    Layer(9, 130, 130, (7, 7), 5, padding=2, groups=130),
    Layer(2, 17, 51, (21, 25), 3, padding=1, groups=17),
    Layer(1, 24, 48, (37, 39), 5, 2, 2, groups=24, padding_mode="circular"),
    Layer(1, 3, 60, (30, 33), 3, groups=3),
    Layer(2, 33, 33, (20, 21), 1, groups=33),
    Layer(2, 80, 80, (15, 19), 3, padding=1, groups=20),
    Layer(1, 72, 72, (27, 29), 3, 2, 1, groups=9),
    Layer(2, 34, 34, (17, 23), 3, padding=2, dilation=2, groups=17),
    Layer(2, 21, 35, (18, 22), 3, padding=1, groups=7),
    Layer(2, 40, 20, (18, 22), 3, padding=1, groups=20),
    Layer(1, 48, 66, (21, 22), 3, padding=1, groups=2),
]
SIGNALS = [
    Layer(2, 24, 33, (701,), 3, padding=1),
    Layer(1, 17, 24, (1003,), 9, padding="causal", dilation=4),
    Layer(3, 5, 17, (2000,), 10, 5, 3, padding_mode="reflect"),
    Layer(1, 1, 1, (40_001,), 33, padding="same"),
    Layer(2, 2, 3, (5000,), 513, padding="full"),
    Layer(2, 80, 80, (307,), 4, padding="causal", groups=80),
    Layer(1, 17, 17, (1500,), 2, padding="causal", dilation=512),
    Layer(1, 1, 24, (9000,), 400, 160),
]
VOLUMES = [
    Layer(1, 17, 24, (7, 10, 13), 3, padding=1),
    Layer(2, 1, 17, (11, 13, 19), 3, padding=1, padding_mode="replicate"),
    Layer(1, 1, 1, (23, 29, 37), 5, padding="same", padding_mode="circular"),
    Layer(1, 3, 24, (6, 21, 23), (3, 7, 7), (1, 2, 2), (1, 3, 3)),
    Layer(2, 24, 17, (5, 9, 11), (1, 3, 3), padding=(0, 1, 1)),
    Layer(2, 24, 17, (9, 7, 8), (3, 1, 1), padding="same", dilation=2),
    Layer(1, 24, 24, (9, 11, 17), 3, (2, 1, 2), 1, groups=24),
    Layer(1, 16, 20, (9, 10, 11), 3, padding=2, dilation=(2, 1, 3), groups=2, padding_mode="reflect"),
]
TRANSPOSED = [
    Layer(2, 33, 24, (13, 17), 4, 2, 1, output_padding=0),
    Layer(1, 24, 17, (19, 21), 3, 2, 1, output_padding=1),
    Layer(1, 24, 24, (15, 14), 6, 2, 2, output_padding=(0, 1)),
    Layer(2, 80, 17, (11, 13), 2, 2, output_padding=0),
    Layer(2, 17, 24, (20, 23), 3, 1, 1, output_padding=0),
    Layer(1, 17, 5, (13, 19), (2, 3), (5, 4), output_padding=(4, 2)),
    Layer(1, 24, 3, (21, 25), 5, (2, 3), 6, (2, 2), output_padding=1),
    Layer(1, 17, 24, (18, 19), 3, 1, 2, 3, output_padding=2),
    Layer(2, 24, 24, (17, 19), 4, 2, 1, groups=24, output_padding=0),
    Layer(1, 20, 35, (15, 16), 3, 2, ((0, 1), (2, 0)), groups=5, output_padding=0),
    Layer(2, 17, 1, (37,), 1024, 256, output_padding=0),
    Layer(1, 24, 17, (301,), 16, 8, 4, output_padding=3),
    Layer(1, 17, 9, (5, 6, 7), (2, 3, 4), 2, (0, 1, 1), output_padding=(0, 1, 0)),
]
MID_SIZED = DENSE + STRIDED + FEW_CHANNELS + POINTWISE + GROUPED + SIGNALS + VOLUMES + TRANSPOSED

# One small layer for each kind of kernel, for tests that vary something else.
KINDS = [
    Layer(2, 17, 19, (11, 13), 3, padding=1),
    Layer(2, 5, 9, (13, 19), 5, 2, "same", padding_mode="reflect"),
    Layer(2, 1, 3, (9, 37), 3),
    Layer(2, 19, 17, (5, 7), 1),
    Layer(2, 19, 19, (9, 21), 3, padding=1, groups=19),
    Layer(2, 12, 12, (7, 9), 3, padding=1, groups=3),
    Layer(2, 3, 5, (67,), 9, padding="causal", dilation=2),
    Layer(2, 3, 5, (4, 5, 7), 3, padding=1),
    Layer(2, 9, 5, (6, 7), 3, 2, 1, output_padding=1),
]
