"""Kernels from text and .npy files."""

import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np

MOST_TEXT_BYTES = 1 << 24
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # a spreadsheet's error, such as #DIV/0!, is a bad cell instead
# The "kernel = np.array(" and ")" of pasted code. A title such as "size = [3, 3]" has one closed list instead.
_CODE = re.compile(r"^\s*(\w+\s*=\s*)?([\w.]+\()?(?=\[)(?!\[[^][]*\])|(?<=\])\)")
_DECORATION = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-"} | dict.fromkeys("[]{}\"'|", " "))


def read_kernel(path: Path) -> np.ndarray:
    """Read rows of finite weights. One row is a horizontal kernel."""
    kernel = _read_npy(path) if path.suffix.lower() == ".npy" else _read_text(path)
    if kernel.ndim > 2 or not kernel.size or kernel.dtype.kind not in "biuf":
        raise ValueError(f"{path} must hold rows of real numbers, but holds {kernel.dtype} of shape {kernel.shape}")
    if not np.isfinite(kernel).all():
        raise ValueError(f"{path} holds a weight that is NaN or infinite")
    return np.atleast_2d(kernel)


def _read_npy(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except ValueError as error:
        raise ValueError(f"{path} is not a .npy file of numbers: {error}") from error


def _read_text(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        content = file.read(MOST_TEXT_BYTES + 1)
    if len(content) > MOST_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MOST_TEXT_BYTES >> 20} MB; save such a kernel with numpy.save")
    text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8, or with numpy.save as a .npy file")
    rows: list[list[float]] = []
    has_decimal_comma, grouped_place = False, ""
    for number, whole_line in enumerate(text.splitlines(), 1):
        place, bare = f"{path}, line {number}", _CODE.sub("", _COMMENT.split(whole_line, maxsplit=1)[0])
        if re.search(r"\]\s*[/*]\s*[\d.]|[\d.)]\s*\*\s*([\w.]+\()?\[", bare):
            raise ValueError(f"{place}: a factor outside the brackets is not read; leave it out and pass --normalize")
        for line in re.split(r"\]\s*,?\s*\[", bare):
            if line.startswith("```") or (not rows and _is_title(line)):
                continue
            fields = _fields(line, place)
            weights = [_weight(field) for field in fields]
            if not fields:
                continue
            has_decimal_comma |= line.count(".") < "".join(fields).count(".")
            if re.search(r"(?<![\d.])[1-9]\d{0,2}\.\d{3}(?!\d)", line):
                grouped_place = place
            if has_decimal_comma and grouped_place:
                raise ValueError(f"{grouped_place}: a point may mark decimals or thousands; use one decimal mark only")
            if None in weights:
                field = fields[weights.index(None)]
                raise ValueError(f"{place}: {field[:40]!r} is not a number" if field else f"{place}: a cell is empty")
            if rows and len(weights) != len(rows[0]):
                raise ValueError(f"{place}: {len(weights)} weights, but the first row has {len(rows[0])}")
            rows.append([weight or 0.0 for weight in weights])
    if not rows:
        raise ValueError(f"{path} holds no rows of numbers")
    return np.array(rows)


def _fields(line: str, place: str) -> list[str]:
    """Split a row. A comma between digits is a decimal mark if something else separates the weights."""
    line = re.sub(r'"([^"]*)"', lambda quoted: _with_point(quoted[1], place), line)
    line = line.translate(_DECORATION).strip().rstrip(",; \t")
    if not line:
        return []
    if ";" in line:
        return [_with_point(field.strip(), place) for field in line.split(";")]
    words = line.split()
    if "," not in line or (len(words) > 1 and not any(word[0] == "," or word[-1] == "," for word in words)):
        return [_with_point(word, place) for word in words]
    if len(words) > 1 and re.search(r"\d,\d", line) and re.search(r"(?<![\d.])0,\d", line) and "." not in line:
        raise ValueError(f"{place}: commas may be both decimal marks and separators; write decimals with a point")
    return [field.strip() for field in line.split(",")]


def _with_point(field: str, place: str) -> str:
    if re.fullmatch(r"\W*[1-9]\d{0,2},\d{3}\W*", field):
        raise ValueError(f"{place}: the comma in {field} may mark decimals or thousands; write a point or nothing")
    return field.replace(",", ".")


def _weight(field: str) -> float | None:
    if field.startswith("(") and field.endswith(")"):  # a spreadsheet's negative number
        field = f"-{field[1:-1]}"
    try:
        return float(Fraction(field)) if "/" in field else float(field)
    except OverflowError:
        return math.inf
    except (ValueError, ZeroDivisionError):
        return None


def _is_title(line: str) -> bool:
    """A line with words, and not mostly numbers. A row with one typing error is no title."""
    tokens = re.findall(r"[^\s,;]+", line.translate(_DECORATION))
    numbers = sum(_weight(token) is not None for token in tokens)
    return 2 * numbers <= len(tokens) and any(map(str.isalpha, line)) and (not numbers or _weight(tokens[0]) is None)
