"""Compares two answers by their structure (lists, relations, tuples, intervals), and its leaves by value."""

import re
from collections.abc import Callable, Sequence

from verl_like.rewards.maths.arithmetic import Value, add, divide, is_close
from verl_like.rewards.maths.expression import VARIABLE, evaluate
from verl_like.rewards.maths.notation import split_unit, tidy

MAX_ANSWER_CHARS = 500
"""Together with bounded arithmetic, this bounds the cost of a comparison."""

_NESTING = r"(?P<opening>\\\{|[({\[]|\\begin)|(?P<closing>\\\}|[)}\]]|\\end)"
_THOUSANDS = r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"
_LIST_SEPARATOR = r"(?:, ?)?\b(?:or|and)\b|[,;]"
_NAME = re.compile(
    rf"(?:\\angle ?)?(?:{VARIABLE}|[A-Z]+|[A-Za-z][a-z ]{{3,}})(?: ?\([\w, ]+\))?|\([a-z](?:, ?[a-z])+\)"
)
_OPTION = re.compile(r"(?i:option |choice )?\(? ?([A-J]) ?(?:\)|[.:](?= )|$) ?(.*)")
_MATRIX = re.compile(r"\\begin\{[pb]matrix\}(.*?)(?:\\newline)? ?\\end\{[pb]matrix\}")


def same_answer(answer: str | None, truth: str | None) -> bool:
    if answer is None or truth is None or max(len(answer), len(truth)) > MAX_ANSWER_CHARS:
        return False
    answer, truth = tidy(answer), tidy(truth)
    try:
        return _same_option(answer, truth) or _same(answer, truth)
    except (RecursionError, ArithmeticError):  # Nested too deeply, or too large to work with.
        return False


def _same(left: str, right: str) -> bool:
    if not left or not right:
        return False
    if _spelling(left) == _spelling(right):
        return True
    left_items, right_items = _items(left), _items(right)
    if left_items != [left] or right_items != [right]:
        return _same_in_any_order(left_items, right_items)
    left_sides, right_sides = _sides(left), _sides(right)
    if left_sides != [left] or right_sides != [right]:
        return _same_equation(left_sides, right_sides)
    if _same_collection(_as_interval(left), _as_interval(right)):
        return True
    return not (_is_tuple(left) or _is_tuple(right)) and _same_quantity(left, right)


def _spelling(text: str) -> str:
    # A space between digits stays: `2 1/4` is not `21/4`. Case matters in formulas and not in words.
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return text if re.search(r"[-+*/^\\=]", text) and not re.search(r"(?<![\\a-z])[a-z]{3}", text) else text.casefold()


def _split(text: str, separator: str) -> list[str]:
    """Splits outside all brackets, and never inside a number such as 1,200."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(f"{_THOUSANDS}|(?P<separator>{separator})|{_NESTING}", text):
        depth += bool(token["opening"]) - bool(token["closing"])
        if token["separator"] and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def _members(inside_brackets: str) -> list[str]:
    """Between brackets a bare comma separates, as in (1,200), unless spaces mark the commas that do."""
    spaced = inside_brackets if ", " in inside_brackets else inside_brackets.replace(",", ", ")
    return _split(spaced, "[,;]")


def _inside(text: str, opening: str, closing: str) -> str | None:
    """What one pair of brackets around the whole text holds."""
    found = re.fullmatch(f"(?:{opening})(.*)(?:{closing})", text)
    if found is None:
        return None
    depth = 0
    for token in re.finditer(_NESTING, found[1]):
        depth += 1 if token["opening"] else -1
        if depth < 0:
            return None
    return found[1].strip()


def _is_tuple(text: str) -> bool:
    return len(_members(_inside(text, r"[(\[]", r"[)\]]") or "")) > 1


def _items(text: str) -> list[str]:
    """The members of a set or a list of solutions. A hedge is such a list, and so never equals one value."""
    inside = _inside(text, r"\\?\{", r"\\\}|(?<!\\)\}")
    items = _split(text, _LIST_SEPARATOR) if inside is None else _members(inside.removesuffix("\\"))
    if len(items) > 1 and split_unit(text)[0] == items[0].partition(" ")[0]:
        return [text]  # The `and` of `12 cats and dogs`.
    signs = {item: "+-" if r"\pm" in item else "+" for item in items}
    return [item.replace(r"\pm", sign) for item in items for sign in signs[item]]


def _same_in_order(left: Sequence[str], right: Sequence[str], same: Callable[[str, str], bool] = _same) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def _same_in_any_order(left: Sequence[str], right: Sequence[str]) -> bool:
    if len(left) != len(right):
        return False
    unmatched = list(right)
    for item in left:
        partner = next((other for other in unmatched if _same(item, other)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def _sides(text: str) -> list[str]:
    exact, *rounded = _split(text, r"\\approx")
    if rounded and (not exact or _NAME.fullmatch(exact)):
        exact = f"{exact}={rounded[0]}"
    return [side for side in _split(exact, r"(?<!!)=|\\in(?![a-z])") if side]


def _same_equation(left: list[str], right: list[str]) -> bool:
    if len(left) < len(right):
        left, right = right, left
    if len(right) == 1:
        # `x = 6/2 = 3` states the value 3, while `2x + 1 = 3` does not.
        if len(left) > 1 and _NAME.fullmatch(left[0]):
            left = left[1:]
        elif len(left) > 1 and _NAME.fullmatch(left[-1]):
            left = left[:-1]
        return all(_same(side, right[0]) for side in left)
    if len(right) != 2 or not all(_same(side, left[-1]) for side in left[1:-1]):
        return False
    ends = [left[0], left[-1]]
    return _same_in_any_order(ends, right) or _proportional(_difference(*ends), _difference(*right))


def _difference(left: str, right: str) -> list[Value | None]:
    pairs = zip(evaluate(left), evaluate(right), strict=True)
    return [None if a is None or b is None else add(a, -b) for a, b in pairs]


def _proportional(left: Sequence[Value | None], right: Sequence[Value | None]) -> bool:
    """Equations have the same solutions if one is a constant multiple of the other."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a and b]
    if all(is_close(a, pairs[0][0]) for a, _ in pairs):
        return False  # Without a variable, any two false statements would be proportional.
    return all(is_close(divide(a, b), divide(*pairs[0])) for a, b in pairs)


def _inequality(text: str) -> tuple[list[str], list[str]]:
    """Its terms in ascending order, and the signs between them. Other texts have one term and no sign."""
    signs, terms = re.findall("[<>≤≥]", text), _split(text, "[<>≤≥]")
    if len(terms) == len(signs) + 1:
        if set(signs) <= set("<≤"):
            return terms, signs
        if set(signs) <= set(">≥"):
            return terms[::-1], ["<" if sign == ">" else "≤" for sign in reversed(signs)]
    return [text], []


def _as_interval(text: str) -> str:
    """`x > 3` as `(3, \\infty)`. Other texts come back as they are."""
    terms, signs = _inequality(text)
    is_variable = [bool(re.fullmatch(VARIABLE, term)) for term in terms]
    if is_variable == [True, False]:
        terms, signs = [r"-\infty", *terms], ["<", *signs]
    elif is_variable == [False, True]:
        terms, signs = [*terms, r"\infty"], [*signs, "<"]
    elif is_variable != [False, True, False]:
        return text
    return f"{'(' if signs[0] == '<' else '['}{terms[0]}, {terms[2]}{')' if signs[1] == '<' else ']'}"


def _same_collection(left: str, right: str) -> bool:
    left_parts, right_parts = (_split(text, r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])") for text in (left, right))
    if len(left_parts) > 1:
        return _same_in_any_order(left_parts, right_parts)
    (left_terms, left_signs), (right_terms, right_signs) = _inequality(left), _inequality(right)
    if left_signs:
        return left_signs == right_signs and _same_in_order(left_terms, right_terms)
    if (left_matrix := _MATRIX.fullmatch(left)) and (right_matrix := _MATRIX.fullmatch(right)):
        left_rows, right_rows = _split(left_matrix[1], r"\\newline"), _split(right_matrix[1], r"\\newline")
        return _same_in_order(left_rows, right_rows, lambda a, b: _same_in_order(_split(a, "&"), _split(b, "&")))
    left_inside, right_inside = (_inside(text, r"[(\[]", r"[)\]]") for text in (left, right))
    if left_inside is None or right_inside is None or (left[0], left[-1]) != (right[0], right[-1]):
        return False
    return _same_in_order(_members(left_inside), _members(right_inside))


def _same_quantity(left: str, right: str) -> bool:
    """A unit may be left out, but not changed. `35%` therefore equals both 35 and 0.35."""
    if _same_value(left, right):
        return True
    (left_value, left_unit), (right_value, right_unit) = split_unit(left), split_unit(right)
    if not (left_unit or right_unit) or not (left_unit <= right_unit or right_unit <= left_unit):
        return False
    return _same(left_value, right_value)


def _same_value(left: str, right: str) -> bool:
    pairs = [(a, b) for a, b in zip(evaluate(left), evaluate(right), strict=True) if a is not None and b is not None]
    return bool(pairs) and all(is_close(a, b) for a, b in pairs)


def _same_option(answer: str, truth: str) -> bool:
    """`(C) 12` answers both `C` and `12`, unless it goes on to name another option."""
    answer, truth = (text.upper() if re.fullmatch(r"\(?[a-j]\)", text) else text for text in (answer, truth))
    chosen, expected = _OPTION.fullmatch(answer), _OPTION.fullmatch(truth)
    if chosen is None or re.search(r"\b(?:[B-HJ]|or)\b|\b[AI](?! [a-z])\b", chosen[2]):
        return False
    if expected and not (chosen[2] and expected[2]):
        return chosen[1] == expected[1]
    return _same(chosen[1], truth) or _same(chosen[2], truth)
