"""What both descriptions share: checked assignment, access as a dict, and readable errors."""

import copy
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, TypeGuard, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from pilot.model.errors import BadParameter, DoesNotExist, suggest
from pilot.model.phrases import Phrased, field_at_fault

if TYPE_CHECKING:
    Held = TypeVar("Held")
    Given = TypeVar("Given")

    class Attribute(Generic[Held, Given]):
        """To a type checker, a field that is read as one type and may be assigned another, or None."""

        def __get__(self, instance: object, owner: type | None = None) -> Held: ...
        def __set__(self, instance: object, value: Given | None) -> None: ...

else:
    Attribute = Annotated  # Pydantic validates with the first type, and ignores the second.

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


def _is_fields(given: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(given, Mapping) and all(isinstance(name, str) for name in given)


class Description(BaseModel):
    """Fields that are set by keyword, attribute or item. Each value is checked when it is set."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, defer_build=True)
    _defaults: ClassVar[dict[str, Any]]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls._defaults = {name: field.get_default(call_default_factory=True) for name, field in cls.model_fields.items()}

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        if fields is not None and not _is_fields(fields):
            raise BadParameter(f"{type(self).__name__} takes keywords or a dict of them, not {_brief.repr(fields)}.")
        given = {**fields, **more} if fields else more
        try:
            super().__init__(
                **{name: value for name, value in given.items() if value is not None or name not in self._defaults}
            )
        except ValidationError as error:
            raise self._bad_parameter(error) from None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A description that an earlier version pickled lacks the newer fields, so they get their defaults."""
        defaults = {name: copy.copy(value) for name, value in self._defaults.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    def _assign(self, name: str, value: Any) -> None:
        self._require_field(name)
        if value is None:
            self.__dict__[name] = copy.copy(self._defaults[name])
            self.model_fields_set.discard(name)
            return
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise self._bad_parameter(error) from None

    if not TYPE_CHECKING:  # A type checker that saw __setattr__ would accept a misspelt field.
        __setattr__ = _assign

    def __getitem__(self, name: str) -> Any:
        self._require_field(name)
        return getattr(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: str) -> bool:
        return name in self._defaults

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return list(self.chosen().items())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with the fields in `update` changed. Unlike Pydantic's own method, this one checks those values."""
        copied = super().model_copy(deep=deep)
        for name, value in (update or {}).items():
            copied[name] = value
        return copied

    def keys(self) -> list[str]:
        """The names of all fields."""
        return list(self._defaults)

    def get(self, name: str, default: Any = None) -> Any:
        """The value of a field, or `default` if there is no such field."""
        return self.__dict__.get(name, default)

    def as_dict(self) -> dict[str, Any]:
        """Every field with its value, defaults included."""
        return dict(self.__dict__)

    def chosen(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = self._defaults
        return {
            name: value
            for name, value in self.__dict__.items()
            if value is not (default := defaults[name]) and (default is None or value != default)
        }

    @classmethod
    def checked(cls, given: object) -> dict[str, Any]:
        """Check a description or a dict, and return a copy of the fields that differ from their defaults."""
        if isinstance(given, cls):
            chosen = given.chosen()
            # A list or dict may have been changed in place since it was assigned, so check it again.
            containers = {name: value for name, value in chosen.items() if isinstance(value, list | dict)}
            return chosen | {name: cls._check_field(name, value) for name, value in containers.items()}
        if _is_fields(given):
            return cls(given).chosen()
        raise BadParameter(f"Expected a {cls.__name__} or a dict of its fields, not {_brief.repr(given)}.")

    @classmethod
    def _check_field(cls, name: str, value: Any) -> Any:
        check = next((each.func for each in cls.model_fields[name].metadata if hasattr(each, "func")), copy.copy)
        try:
            return check(value)
        except ValueError as error:
            raise cls._bad_value(name, value, str(error)) from None

    @classmethod
    def restored(cls, chosen: Mapping[str, Any]) -> Self:
        """Rebuild a description from stored values, without checking them again."""
        return cls.model_construct(**chosen)

    @classmethod
    def _require_field(cls, name: str) -> None:
        if name not in cls._defaults:
            raise DoesNotExist(f"{cls.__name__} has no field {name!r}. {suggest(str(name), cls._defaults)}")

    @classmethod
    def _bad_parameter(cls, error: ValidationError) -> BadParameter:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if name not in cls._defaults:
            return BadParameter(f"{cls.__name__} has no field {name!r}. {suggest(name, cls._defaults)}")
        why = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return cls._bad_value(name, first["input"], why.rstrip("."))

    @classmethod
    def _bad_value(cls, name: str, value: object, why: str) -> BadParameter:
        return BadParameter(Phrased(field_at_fault(cls.__name__, name), f" cannot be {_brief.repr(value)}: {why}."))
