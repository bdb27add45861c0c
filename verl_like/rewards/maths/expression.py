"""Evaluates LaTeX and plain-text expressions.

math-verify and latex2sympy are not used: both pass pieces of their input to SymPy's string parser, which calls `eval`,
and only a signal can stop them on `\\gcd(9^{9^9}, 3)`. This parser does nothing but bounded arithmetic. Formulas are
compared by their values at a few points.
"""

import math
import random
import re
from fractions import Fraction
from functools import lru_cache

from verl_like.rewards.maths import arithmetic
from verl_like.rewards.maths.arithmetic import Value, add, divide, multiply, power
from verl_like.rewards.maths.notation import MAGNITUDES, is_product

# The ranges that variables are drawn from. The later ones tell |x| from x.
_POSITIVE_RANGES = ((0.1, 1), (1, 4), (4, 12))
_RANGES = (*_POSITIVE_RANGES, (-4, -0.1), (-4, 4), (-9, 9))

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+)(?!\d)|\d+"
_NUMBER = rf"(?:(?:{_DIGITS})(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_REPEATING = r"(\d*)\.(\d*) ?(?:\\(?:overline|bar|dot) ?\{?(\d+)\}?|\((\d+)\))"
_MIXED = r"(\d+)(?: ?\\frac ?(?:\{ ?(\d+) ?\}|(\d)) ?(?:\{ ?(\d+) ?\}|(\d))| (\d+) ?/ ?(\d+))"
_SCALE = rf"%|°|({'|'.join(MAGNITUDES)})\b"
_FUNCTION = r"\\?((?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|exp|ln|log)"
_GREEK = r"\\(?:alpha|beta|gamma|delta|(?:var)?epsilon|theta|lambda|mu|rho|sigma|tau|(?:var)?phi|psi|omega)"
VARIABLE = rf"(?:[a-zA-Z]|{_GREEK})(?:_\w+)?"
_WORD = r"(?!\\?(?:pi|sqrt))(?<![a-zA-Z])[a-zA-Z]{4,}"
_STARTS_FACTOR = r"(?=[a-zA-Z({]|\\(?!rfloor|rceil))"
_BRACKETS = {r"\(": r"\)", r"\{": r"\}", r"\[": r"\]"}


@lru_cache(maxsize=512)
def evaluate(text: str) -> tuple[Value | None, ...]:
    """The expression's value at each sample point: None where it has none, and everywhere if it cannot be read."""
    if re.fullmatch(r"[a-zA-Z ]+", text) and text != "pi" and not is_product(text.replace(" ", "")):
        return (None,) * len(_RANGES)  # As products, anagrams would be equal.
    values: list[Value | None] = []
    for point in range(len(_RANGES)):
        parser = _Parser(text, point)
        try:
            values.append(parser.parse())
        except (ArithmeticError, ValueError, TypeError):
            values.append(None)
        if not parser.saw_variable:
            return (values[-1],) * len(_RANGES)
    return tuple(values)


class _Parser:
    """Recursive descent that computes as it reads, and raises ValueError at anything it does not know."""

    def __init__(self, text: str, point: int) -> None:
        self._text = text
        self._position = 0
        self._point = point
        self._inside_bars = False
        self.saw_variable = False

    def parse(self) -> Value:
        return self._until("$")

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self._text, self._position)

    def _take(self, pattern: str) -> re.Match[str] | None:
        found = self._peek(pattern)
        if found:
            self._position = found.end()
        return found

    def _until(self, closing: str) -> Value:
        value = self._product()
        while self._peek("[-+]"):
            value = add(value, self._product())
        if not self._take(closing):
            raise ValueError(f"expected {closing}")
        return value

    def _product(self) -> Value:
        value = self._signed()
        while True:
            if self._take(r"\*"):
                value = multiply(value, self._signed())
            elif self._take(r"/|\\over(?![a-z])"):
                value = divide(value, self._signed())
            # A number cannot follow without a sign, or `0 to 5` and `2 3` would be products.
            elif self._peek(_STARTS_FACTOR) or (self._peek(r"\|") and not self._inside_bars):
                value = multiply(value, self._factor())
            else:
                return value

    def _signed(self) -> Value:
        if sign := self._take("([-+])"):
            return -self._signed() if sign[1] == "-" else self._signed()
        return self._factor()

    def _factor(self) -> Value:
        value = self._mixed_number() or self._atom()
        if self._take("!(?!!)"):
            value = arithmetic.factorial(value)
        if self._take(r"\^"):
            value = self._power(value, self._exponent())
        while scale := self._take(_SCALE):
            if scale[1]:
                value = multiply(value, Fraction(MAGNITUDES[scale[1]]))
            elif scale[0].endswith("%"):
                value = divide(value, Fraction(100))
            else:
                value = multiply(value, arithmetic.constant("pi") / 180)
        return value

    def _exponent(self) -> Value:
        if self._take("-"):
            return -self._exponent()
        value = self._atom()
        return self._power(value, self._exponent()) if self._take(r"\^") else value

    def _mixed_number(self) -> Fraction | None:
        found = self._peek(_MIXED)
        if found is None:
            return None
        whole, numerator, denominator = (int(digits) for digits in found.groups() if digits)
        if numerator >= denominator:
            return None
        self._position = found.end()
        return whole + Fraction(numerator, denominator)

    def _atom(self) -> Value:
        if repeating := self._take(_REPEATING):
            whole, fixed, period = repeating[1], repeating[2], repeating[3] or repeating[4]
            return (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
        if number := self._take(_NUMBER):
            mantissa, _, exponent = re.sub("[, ]", "", number[0].lower()).partition("e")
            return multiply(Fraction(mantissa), power(Fraction(10), Fraction(exponent or 0)))
        for opening, closing in _BRACKETS.items():
            if self._take(opening):
                return self._until(closing)
        if self._take(r"\|"):
            was_inside, self._inside_bars = self._inside_bars, True
            value, self._inside_bars = abs(self._until(r"\|")), was_inside
            return value
        return self._command()

    def _command(self) -> Value:
        if self._take(r"\\frac"):
            return divide(self._argument(), self._argument())
        if self._take(r"\\binom"):
            return arithmetic.binomial(self._argument(), self._argument())
        if self._take(r"\\?sqrt"):
            degree = self._until(r"\]") if self._take(r"\[") else Fraction(2)
            return self._power(self._atom(), divide(Fraction(1), degree))
        if rounding := self._take(r"\\l(floor|ceil)"):
            value = self._until(rf"\\r{rounding[1]}")
            if isinstance(value, Fraction):
                return Fraction(getattr(math, rounding[1])(value))
            return arithmetic.apply(rounding[1], value)
        if function := self._take(_FUNCTION):
            return self._function(function[1])
        if self._take(r"\\?pi"):
            return arithmetic.constant("pi")
        if not self._peek(_WORD) and (variable := self._take(VARIABLE)):
            return self._variable(variable[0].strip())
        raise ValueError("not an expression")

    def _argument(self) -> Value:
        """Without braces LaTeX takes one digit, as in `\\frac12`."""
        digit = self._take(r"\d")
        return Fraction(digit[0]) if digit else self._atom()

    def _function(self, name: str) -> Value:
        base = self._atom_after_subscript() if name == "log" and self._take("_") else Fraction(10)
        exponent = self._exponent() if self._take(r"\^") else Fraction(1)
        if exponent == -1:
            name, exponent = f"arc{name}", Fraction(1)
            if not re.fullmatch(_FUNCTION, name):
                raise ValueError("no such inverse")
        if self._peek(r"[({]"):
            argument = self._atom()
        else:
            argument = self._signed()
            while self._peek(_STARTS_FACTOR) and not self._peek(_FUNCTION):
                argument = multiply(argument, self._factor())
        if name in ("ln", "log"):
            self._require_real(argument)
            value = arithmetic.apply("ln", argument)
            value = divide(value, arithmetic.apply("ln", base)) if name == "log" else value
        else:
            value = arithmetic.apply(name.replace("arc", "a"), argument)
        return power(value, exponent)

    def _atom_after_subscript(self) -> Value:
        digits = self._take(r"\d+")  # Not `_NUMBER`, which would read the `2 128` of a logarithm as one number.
        return Fraction(digits[0]) if digits else self._atom()

    def _power(self, base: Value, exponent: Value) -> Value:
        if not (isinstance(exponent, Fraction) and exponent.denominator % 2):
            self._require_real(base)
        return power(base, exponent)

    def _require_real(self, argument: Value) -> None:
        """Negative points count only inside the real domain: ln(xy) and ln x + ln y differ outside it."""
        if self._point >= len(_POSITIVE_RANGES) and arithmetic.is_negative(argument):
            raise ValueError("outside the real domain")

    def _variable(self, name: str) -> Value:
        if name in ("e", "i"):
            return arithmetic.constant("e" if name == "e" else "j")
        self.saw_variable = True
        return arithmetic.inexact(random.Random(f"{name} {self._point}").uniform(*_RANGES[self._point]))


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(f" ?(?:{pattern})")
