"""Is this the output that a page shows?

Spacing and blank lines do not count. `...` stands for any lines or, within a line, any words.
CPUs round differently, so a decimal may be off in its sixth digit, or by one in the last of three
or more digits, and all sizes below 1e-5 (which are rounding errors) count as one.
"""

import math
import re
from decimal import Decimal
from functools import cache

GAP = "..."
_NUMBER = r"-?\d+(?:\.(?!\.)\d*)?(?:e[-+]?\d+)?"
_WORD = re.compile(rf"\.\.\.|{_NUMBER}|\w+|\S")
_NOISE = 1e-5


def agrees(shown, printed):
    return _fits(_lines(shown), _lines(printed), (GAP,), _same_line)


def _lines(text):
    return [tuple(_WORD.findall(line)) for line in text.splitlines() if line.strip()]


def _fits(pattern, items, gap, same):
    @cache
    def rest_fits(at, start):
        while at < len(pattern) and pattern[at] != gap:
            if start == len(items) or not same(pattern[at], items[start]):
                return False
            at, start = at + 1, start + 1
        if at == len(pattern):
            return start == len(items)
        return any(rest_fits(at + 1, later) for later in range(start, len(items) + 1))

    return rest_fits(0, 0)


def _same_line(shown, printed):
    return _fits(shown, printed, GAP, _same_word)


def _same_word(shown, printed):
    if shown == printed:
        return True
    words = (shown, printed)
    if not all(re.fullmatch(_NUMBER, word) for word in words):
        return False
    if all(word.lstrip("-").isdecimal() for word in words):
        return False  # counts are exact
    first, second = map(float, words)
    _, digits, exponent = Decimal(shown).as_tuple()
    last_digit = 1.01 * 10.0**exponent if len(digits) >= 3 and exponent < 0 else 0
    is_noise = max(abs(first), abs(second)) < _NOISE
    return is_noise or math.isclose(first, second, rel_tol=_NOISE, abs_tol=last_digit)
