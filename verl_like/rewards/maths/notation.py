"""Rewrites an answer in one spelling, and takes off what is presentation and not value."""

import re
import unicodedata

from verl_like.rewards.maths.extract import closing_brace

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
        **dict.fromkeys("\u00d7\u00b7\u22c5\u2217", "*"),
        **dict.fromkeys("\u00f7\u2044\u2215", "/"),
        **dict.fromkeys('€£¥₹`"“”\u200b', ""),
        **dict.fromkeys("°º", r"^\circ "),
        **{"π": r"\pi ", "θ": r"\theta ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "∞": r"\infty ", "±": r"\pm "},
        **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ", "\u222a": r"\cup "},
        **{"∅": r"\{\}", "\u211d": r"\mathbb{R}", "。": "."},
        # The space keeps a mixed number's parts apart.
        **{fraction: " " + unicodedata.normalize("NFKC", fraction).replace("\u2044", "/") for fraction in "½⅓⅔¼¾⅕⅛⅜⅝⅞"},
    }
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|math(?:rm|bf|it|sf)|boldsymbol|operatorname|boxed) *\{")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?=[a-z]{2})(?!.*\\end)", r"\\"),  # Backslashes doubled by a data set's escaping.
        (r"\\\\", r" \\newline "),
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right)(?![a-z])\.?|\\(?:[bB]igg?[lr]?|displaystyle|euro|pounds)(?![a-z])|\\!", ""),
        (r"\\[,;: ]|\\q?quad|~", " "),
        (r"\\?\$|\\[()\[\]]", ""),
        (r"(?<=[\w)])\*\*(?=[\d(]|-\d)", "^"),
        (r"\*\*+|__", ""),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\(?:times|cdot|ast)(?![a-z])|(?<=\d) ?x ?(?=10\^)", "*"),
        (r"\\div(?![a-z])", "/"),
        (r"\\[lr]?vert(?![a-z])", "|"),
        (r"\\%| ?\b(?i:per ?cent)\b", "%"),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree| ?(?<![a-z\\])(?i:degrees?|deg)\b", "°"),
        (r"\\le(?:q|qslant)?(?![a-z])|<=", "≤"),
        (r"\\ge(?:q|qslant)?(?![a-z])|>=", "≥"),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\(?:emptyset|varnothing)", r"\\{\\}"),
        (r"(?<![a-z\\])inf(?:inity)?\b", r"\\infty"),
        (r"(^|[,(\[]) ?\+ ?(?=\\infty)", r"\1"),
        (r"\\mathbb ?\{R\}", r"(-\\infty,\\infty)"),
        (r"(?<=[\d}]) *\\text\{ ?([a-zA-Z]{1,2})\}$", r" \1 unit"),  # Without its font it would be a variable.
        (r"_\{(\w+)\}", r"_\1"),
        (r"\s+", " "),
    ]
]

MAGNITUDES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MAGNITUDE = "|".join(MAGNITUDES)
# Words that change a number's value or hedge it, and so are never a unit or an introduction.
_QUALIFIER = re.compile(
    r"\b(?:or|nor|not|no|either|maybe|perhaps|possibly|unless|wrong|incorrect|least|most|than"
    r"|plus|minus|times (?=\w)|over|divided|squared|cubed|factorial|root|power|pi|sqrt|sin|cos|tan|log|exp"
    rf"|half|halves|(?:third|fourth|fifth|tenth|hundredth|thousandth)s?|{_MAGNITUDE}"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten)\b",
    re.IGNORECASE,
)
_INTRODUCTION = re.compile(r"(?:[a-z']+ )+(?:is|are|equals):? (?=.*[\d\\])|(?:the )?(?:final )?answer is:? ", re.I)
_UNIT = re.compile(
    rf"(?P<value>.*?[\d}})\]](?: (?:{_MAGNITUDE})\b)?|.*?\\pi)"
    r"(?P<unit> ?[%°](?: ?[a-z][a-z ]*)?|(?:\.? )?/?[a-z](?:[a-z .,/'-]|\^\{?[23]\}?)*| \([a-z ]{4,}\))",
    re.IGNORECASE,
)
_UNIT_SPELLINGS = (
    "millimeter|millimetre|mm centimeter|centimetre|cm meter|metre|m kilometer|kilometre|km inch|inche|in "
    "foot|feet|ft yard|yd mile|mi milligram|mg gram|g kilogram|kg pound|lb ounce|oz milliliter|ml liter|litre|l "
    "second|sec|s minute|min hour|hr|h dollar|usd radian|rad square|sq mph am pm"
)
_UNIT_NAMES = {spelling: unit.split("|")[0] for unit in _UNIT_SPELLINGS.split() for spelling in unit.split("|")}


def tidy(answer: str) -> str:
    """The answer without markdown, fonts, spacing, currency signs, an introduction or a closing period."""
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", answer.translate(_SYMBOLS))
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = " ".join(_without_styles(text).split()).strip(" *_")
    text = re.sub(r"(?<!\.)[.,;]$", "", text).strip(" *_")
    introduction = _INTRODUCTION.match(text)
    return text[introduction.end() :] if introduction and not _QUALIFIER.search(introduction[0]) else text


def split_unit(text: str) -> tuple[str, frozenset[str]]:
    """`15 mins` gives `15` and {minute}. A text with no unit comes back whole."""
    found = _UNIT.fullmatch(text)
    if found is None or _QUALIFIER.search(found["unit"]):
        return text, frozenset()
    unit = found["unit"].lower()
    words = [word.removesuffix("s") or word for word in re.findall(r"[%°]|[a-z]+", unit.replace(".m", "m"))]
    first = words[0]
    if first == "°" and re.search("sin|cos|tan|cot|sec|csc", found["value"]):
        return text, frozenset()  # The degrees are the argument's, and not the result's.
    # `2x`, `2 xy` and `2m` are products, while `2 m`, `2cm` and `2 cats` are quantities.
    if unit[0].isalpha():
        is_unit = first in _UNIT_NAMES and len(first) > 1
    else:
        is_unit = first in _UNIT_NAMES or first in "%°" or any(map(_is_word, re.findall(r"[a-z]+", unit)))
    if not is_unit:
        return text, frozenset()
    return found["value"], frozenset(_UNIT_NAMES.get(word, word) for word in words)


def _is_word(letters: str) -> bool:
    return len(letters) > 2 and not is_product(letters)


def is_product(letters: str) -> bool:
    """Whether letters on their own are read as variables (`xy`) and not as a word."""
    return len(letters) == 1 or set(letters) <= set("abcxyz") or bool(re.fullmatch("[^aeiouyA-Z]+", letters))


def _without_styles(text: str) -> str:
    while style := _STYLE.search(text):
        end = closing_brace(text, style.end() - 1)
        if end is None:
            break
        text = f"{text[: style.start()]} {text[style.end() : end]} {text[end + 1 :]}"
    return text
