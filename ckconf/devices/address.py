"""What `data_ptr` gives for a tensor that has no data."""

import operator
from collections.abc import Callable
from typing import Any

_SPAN = 1 << 48  # each storage has a range of this size, and the first range is nobody's


def _lifted(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Address", other: object) -> Any:
        if isinstance(other, Address):
            other = other._number
        if not isinstance(other, int):
            return NotImplemented
        result = operation(other, self._number) if reflected else operation(self._number, other)
        return result if abs(result) < _SPAN else Address(result)  # a remainder or a distance is harmless

    return method


class Address:
    """Can be compared, hashed, moved and aligned. It is no `int`, so no kernel can take it for a pointer."""

    __slots__ = ("_number",)

    def __init__(self, number: int) -> None:
        self._number = number

    @classmethod
    def within(cls, storage: object, offset: int = 0) -> "Address":
        return cls(id(storage) * _SPAN + offset)

    def __index__(self) -> int:
        raise TypeError("it needs a tensor's address as a number, as a kernel past torch's dispatcher does")

    def __hash__(self) -> int:
        return hash(self._number)

    def __repr__(self) -> str:
        return f"<address {self._number:#x}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    __eq__, __ne__ = _lifted(operator.eq), _lifted(operator.ne)
    __lt__, __le__ = _lifted(operator.lt), _lifted(operator.le)
    __gt__, __ge__ = _lifted(operator.gt), _lifted(operator.ge)
    __add__ = __radd__ = _lifted(operator.add)
    __mul__ = __rmul__ = _lifted(operator.mul)
    __and__ = __rand__ = _lifted(operator.and_)
    __or__ = __ror__ = _lifted(operator.or_)
    __xor__ = __rxor__ = _lifted(operator.xor)
    __sub__, __rsub__ = _lifted(operator.sub), _lifted(operator.sub, reflected=True)
    __mod__, __floordiv__ = _lifted(operator.mod), _lifted(operator.floordiv)
    __lshift__, __rshift__ = _lifted(operator.lshift), _lifted(operator.rshift)

    def __neg__(self) -> "Address":
        return Address(-self._number)

    def __abs__(self) -> "Address":
        return Address(abs(self._number))
