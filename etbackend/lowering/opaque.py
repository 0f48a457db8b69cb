"""A stand-in for Python state, which shows whether a call's result depends on that state."""

from typing import Any, NoReturn

from torch import Tensor

from etbackend.errors import EtBackendError

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_KEEPING = "neg pos abs round invert call getitem next lt le gt ge eq ne"
_REVEALING = "bool index int float complex len iter contains hash array"


def lost_state(change: str) -> EtBackendError:
    return EtBackendError(
        f"{change}, and a later call may depend on that, but an exported program treats every call "
        "as the first. If it is state, start it as a tensor of its final shape and change that. "
        "Otherwise set it before lowering, or keep the code from reading it."
    )


class Opaque:
    """It can be updated, printed and computed with, which gives itself. Any other use raises.

    Args:
        change: What happened to the value that it stands for, for the error.
    """

    def __init__(self, change: str) -> None:
        self._change = change

    def __getattr__(self, name: str) -> "Opaque":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __delitem__(self, key: object) -> None:
        pass

    def __format__(self, spec: str) -> str:
        return "?"

    def _keep(self, *args: object, **kwargs: object) -> "Opaque":
        return self

    def _reveal(self, *args: object, **kwargs: object) -> NoReturn:
        raise lost_state(self._change)

    def _from_the_right(self, other: Any) -> "Opaque":
        """`tensor += opaque` also ends here, and must not pass as if it had written nothing."""
        return self._reveal() if isinstance(other, Tensor) else self


for _name in (*_OPERATORS.split(), *_KEEPING.split()):
    setattr(Opaque, f"__{_name}__", Opaque._keep)
for _name in _OPERATORS.split():
    setattr(Opaque, f"__r{_name}__", Opaque._from_the_right)
for _name in _REVEALING.split():
    setattr(Opaque, f"__{_name}__", Opaque._reveal)
