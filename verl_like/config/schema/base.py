"""What all sections share."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt


def as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def negative_as_none(value: Any) -> Any:
    return None if isinstance(value, int) and value < 0 else value


def _zero_as_none(value: Any) -> Any:
    return None if value == 0 else negative_as_none(value)


S = TypeVar("S", bound="Section")
Strings = Annotated[tuple[str, ...], BeforeValidator(as_list)]
# verl spells "off" as -1 or 0.
OptionalCount = Annotated[PositiveInt | None, BeforeValidator(_zero_as_none)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )

    def changed(self: S, **changes: Any) -> S:
        """A copy. The changes are not validated."""
        return self.model_copy(update=changes)
