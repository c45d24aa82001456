"""The fused optimizers of embedding tables, under the argument names of TensorFlow's TPU ones.

The formulas and checks are the C++ library's; ``repr`` shows every value.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict

from typing_extensions import Unpack

from sparseloom._library import ops

__all__ = ["FTRL", "SGD", "Adagrad", "AdagradMomentum", "Adam", "Optimizer", "RowwiseAdagrad"]

Schedule = Callable[[], float] | Callable[[int], float]


class CommonArguments(TypedDict, total=False):
    """What every optimizer takes, in the order in which it acts on a row."""

    clipvalue: float | Sequence[float | None] | None  # clamps the row's summed gradient
    l2: float  # coupled decay, as torch's weight_decay
    weight_decay_factor: float  # decoupled decay
    multiply_weight_decay_factor_by_learning_rate: bool
    clip_weight_min: float | None
    clip_weight_max: float | None


class Optimizer:
    """The settings of an optimizer. Its state belongs to each table that uses it.

    ``learning_rate`` may be a callable, which is asked before each update. If it needs an argument,
    that is the number of updates the table has had.
    """

    name: ClassVar[str]

    def __init__(self, learning_rate: float | Schedule | None = None, **arguments: object):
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

    def __init__(self, learning_rate: float | Schedule = 0.01, **common: Unpack[CommonArguments]):
        super().__init__(learning_rate, **common)


class Adagrad(Optimizer):
    """``n += g^2; w -= lr * g / sqrt(n)``."""

    name = "adagrad"

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        *,
        initial_accumulator_value: float = 0.1,
        **common: Unpack[CommonArguments],
    ):
        super().__init__(
            learning_rate, initial_accumulator_value=initial_accumulator_value, **common
        )


class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each row."""

    name = "rowwise_adagrad"

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        *,
        initial_accumulator_value: float = 0.1,
        **common: Unpack[CommonArguments],
    ):
        super().__init__(
            learning_rate, initial_accumulator_value=initial_accumulator_value, **common
        )


class AdagradMomentum(Optimizer):
    """Adagrad whose steps go through a momentum."""

    name = "adagrad_momentum"

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        *,
        momentum: float = 0.0,
        use_nesterov: bool = False,
        exponent: float = 2.0,
        beta2: float = 1.0,
        epsilon: float = 1e-10,
        **common: Unpack[CommonArguments],
    ):
        super().__init__(
            learning_rate,
            momentum=momentum,
            use_nesterov=use_nesterov,
            exponent=exponent,
            beta2=beta2,
            epsilon=epsilon,
            **common,
        )


class Adam(Optimizer):
    """Without ``sum_inside_sqrt``, it is ``torch.optim.SparseAdam``."""

    name = "adam"

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-07,
        lazy_adam: bool = True,
        sum_inside_sqrt: bool = True,
        bias_correction: bool = True,
        **common: Unpack[CommonArguments],
    ):
        super().__init__(
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            lazy_adam=lazy_adam,
            sum_inside_sqrt=sum_inside_sqrt,
            bias_correction=bias_correction,
            **common,
        )


class FTRL(Optimizer):
    """Follow the regularised leader, whose L1 term sets weights to exactly 0."""

    name = "ftrl"

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        *,
        learning_rate_power: float = -0.5,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
        multiply_linear_by_learning_rate: bool = False,
        **common: Unpack[CommonArguments],
    ):
        super().__init__(
            learning_rate,
            learning_rate_power=learning_rate_power,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            beta=beta,
            initial_accumulator_value=initial_accumulator_value,
            multiply_linear_by_learning_rate=multiply_linear_by_learning_rate,
            **common,
        )
