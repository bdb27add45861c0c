"""Arithmetic whose every operation has a bounded cost.

Rational values stay exact. The others have `_DIGITS` digits, from mpmath, which is imported only when one turns up.
"""

import math
import threading
from fractions import Fraction
from typing import Any

Value = Any
"""A Fraction, or one of mpmath's real or complex numbers."""

_DIGITS = 150
_NOISE = 1e-120
"""A relative difference this small is rounding."""
_MAX_BITS = 32_768
_MAX_FACTORIAL = 3000

_thread_state = threading.local()


class TooCostly(ArithmeticError):
    pass


def _context() -> Any:
    # mpmath changes a context's precision while it works, so threads cannot share one.
    if not hasattr(_thread_state, "context"):
        import mpmath

        _thread_state.context = mpmath.MPContext()
        _thread_state.context.dps = _DIGITS
    return _thread_state.context


def inexact(value: Value) -> Value:
    if isinstance(value, Fraction):
        return _context().mpf(value.numerator) / value.denominator
    return _context().convert(value)


def constant(name: str) -> Value:
    """`pi`, `e` or `j`."""
    return +getattr(_context(), name)


def is_close(left: Value, right: Value) -> bool:
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return left == right
    left, right = inexact(left), inexact(right)
    return bool(abs(left - right) <= _NOISE * abs(left))


def add(left: Value, right: Value) -> Value:
    left, right = _alike(left, right)
    # Closeness is relative, so that tiny is not zero. What is left of a cancellation must then be a true zero.
    return Fraction(0) if is_close(left, -right) else _bounded(left + right)


def multiply(left: Value, right: Value) -> Value:
    left, right = _alike(left, right)
    return _bounded(left * right)


def divide(left: Value, right: Value) -> Value:
    left, right = _alike(left, right)
    return _bounded(left / right)


def power(base: Value, exponent: Value) -> Value:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if (_num_bits(base) - 1) * abs(exponent) > _MAX_BITS:
            raise TooCostly
        return _bounded(base**exponent.numerator)
    if isinstance(exponent, Fraction) and exponent.denominator % 2 and is_negative(base):
        # An odd root of a negative number means the real one.
        return multiply(power(-base, exponent), Fraction(-1 if exponent.numerator % 2 else 1))
    return _bounded(inexact(base) ** _moderate(exponent))


def factorial(value: Value) -> Value:
    if abs(value) > _MAX_FACTORIAL:
        raise TooCostly
    if isinstance(value, Fraction) and value.denominator == 1:
        return Fraction(math.factorial(value.numerator))
    return apply("factorial", value)


def binomial(total: Value, chosen: Value) -> Value:
    return divide(factorial(total), multiply(factorial(chosen), factorial(add(total, -chosen))))


def apply(function: str, argument: Value) -> Value:
    """One of mpmath's functions of one argument."""
    argument = inexact(argument) if function == "ln" else _moderate(argument)
    result = getattr(_context(), function)(argument)
    # Rounding gives sin(pi) a tiny value and tan(pi/2) a huge one.
    if function in ("tan", "cot", "sec", "csc") and abs(result) * _NOISE > 1:
        raise ZeroDivisionError
    is_noise = function != "exp" and abs(result) < _NOISE * min(abs(argument), 1)
    return Fraction(0) if is_noise else _bounded(result)


def is_negative(value: Value) -> bool:
    return bool(value.imag == 0 and value.real < 0)


def _alike(left: Value, right: Value) -> tuple[Value, Value]:
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return left, right
    return inexact(left), inexact(right)


def _num_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _moderate(value: Value) -> Value:
    """An exponent or an angle: the work grows with its size."""
    if abs(value) > _MAX_BITS:
        raise TooCostly
    return inexact(value)


def _bounded(value: Value) -> Value:
    if value == 0:
        return Fraction(0)
    if not isinstance(value, Fraction) and not _context().isfinite(value):
        raise ZeroDivisionError
    if (_num_bits(value) if isinstance(value, Fraction) else abs(_context().mag(value))) > _MAX_BITS:
        raise TooCostly
    return value
