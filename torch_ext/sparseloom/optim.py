"""The fused optimizers of embedding tables, under the argument names of TensorFlow's TPU ones.

Each takes ``learning_rate``, its own arguments, and these:

- ``clipvalue``: a number ``c`` or a pair, to which a row's summed gradient is clamped.
- ``l2``: coupled decay, as torch's ``weight_decay``.
- ``weight_decay_factor`` and ``multiply_weight_decay_factor_by_learning_rate``: decoupled decay.
- ``clip_weight_min`` and ``clip_weight_max``.

The formulas, defaults and checks are the C++ library's; ``repr`` shows every value.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from sparseloom._library import ops

__all__ = ["FTRL", "SGD", "Adagrad", "AdagradMomentum", "Adam", "Optimizer", "RowwiseAdagrad"]

Schedule = Callable[[], float] | Callable[[int], float]
Argument = float | bool | Sequence[float] | None


class Optimizer:
    """The settings of an optimizer. Its state belongs to each table that uses it.

    ``learning_rate`` may be a callable, which is asked before each update. If it needs an argument,
    that is the number of updates the table has had.
    """

    name: ClassVar[str]

    def __init__(self, learning_rate: float | Schedule | None = None, **arguments: Argument):
        given = {key: self._convert(key, v) for key, v in arguments.items() if v is not None}
        if learning_rate is not None and not callable(learning_rate):
            given["learning_rate"] = float(learning_rate)
        try:
            self._arguments, self._slot_is_rowwise = ops._describe_optimizer(self.name, given)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        default = self._arguments["learning_rate"]
        self.learning_rate: float | Schedule = learning_rate if callable(learning_rate) else default

    def _convert(self, key: str, value: Any) -> bool | float | list[float]:
        try:
            if isinstance(value, tuple | list):
                # In a pair, None leaves that side open.
                low, high = value
                return [
                    float("-inf" if low is None else low),
                    float("inf" if high is None else high),
                ]
            return value if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            raise ValueError(f"{self.name}: {key} cannot be {value!r}") from None

    def _next_rate(self, factor: float) -> float | Callable[[int], float]:
        """The rate of the next update, or the function that gives it from a table's step count."""
        rate: Any = self.learning_rate
        if not callable(rate):
            return float(rate) * factor
        try:
            inspect.signature(rate).bind()
        except TypeError:
            return rate
        return float(rate())

    def __getattr__(self, key: str) -> Any:
        try:
            return self.__dict__["_arguments"][key]
        except KeyError:
            raise AttributeError(key) from None

    def __repr__(self) -> str:
        arguments = (
            {"learning_rate": None} | self._arguments | {"learning_rate": self.learning_rate}
        )
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"


def _next_rates(
    optimizers: Mapping[str, Optimizer], step_count: Callable[[str], int], factor: float
) -> list[float]:
    """Tables that share an optimizer ask it once. ``factor`` is a scheduler's."""
    rates = {each: each._next_rate(factor) for each in dict.fromkeys(optimizers.values())}
    return [
        float(rate(step_count(table))) if callable(rate := rates[optimizer]) else rate
        for table, optimizer in optimizers.items()
    ]


class SGD(Optimizer):
    """``w -= lr * g``."""

    name = "sgd"


class Adagrad(Optimizer):
    """``n += g^2; w -= lr * g / sqrt(n)``. Takes ``initial_accumulator_value``."""

    name = "adagrad"


class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each row. Takes ``initial_accumulator_value``."""

    name = "rowwise_adagrad"


class AdagradMomentum(Optimizer):
    """Takes ``momentum``, ``use_nesterov``, ``exponent``, ``beta2`` and ``epsilon``."""

    name = "adagrad_momentum"


class Adam(Optimizer):
    """Takes ``beta_1``, ``beta_2``, ``epsilon``, ``lazy_adam``, ``sum_inside_sqrt`` and
    ``bias_correction``. Without ``sum_inside_sqrt``, it is ``torch.optim.SparseAdam``.
    """

    name = "adam"


class FTRL(Optimizer):
    """Takes ``learning_rate_power``, ``l1_regularization_strength``,
    ``l2_regularization_strength``, ``beta``, ``initial_accumulator_value`` and
    ``multiply_linear_by_learning_rate``.
    """

    name = "ftrl"
