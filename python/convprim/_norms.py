"""Batch, group, instance, layer and RMS norms."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, cast

from typing_extensions import Unpack

from . import _core
from ._arguments import NORMS, choose, flag, integer, keywords, optional_activation, real
from ._arrays import ArrayT, Home
from ._core import Array, Error


class Statistics(NamedTuple):
    mean: Any
    variance: Any  # biased


class NormGradients(NamedTuple):
    """Each is None where the norm has no such input."""

    x: Any
    weight: Any
    bias: Any
    residual: Any


class NormOptions(TypedDict, total=False):
    mode: str
    groups: int
    epsilon: float
    statistics: tuple[Any, Any] | None
    residual: Any
    activation: str | None
    activation_parameter: float | None
    stream: int | None


class Sets:
    """The sets of a tensor's values that share a mean and a variance."""

    def __init__(
        self,
        home: Home,
        shape: Sequence[int],
        mode: object,
        groups: object,
        names: tuple[str, str] = ("mode", "groups"),
    ) -> None:
        self._home, self.mode = home, NORMS[choose(names[0], mode, NORMS)]
        self._groups = integer(names[1], groups, 1)
        if self._groups != 1 and self.mode != "group":
            raise Error(f"{names[1]} is {groups}, but {names[0]} is {mode!r}: only 'group' takes it")
        images, channels, *pixels = shape
        of_channels = {"batch": [channels], "group": [images, self._groups], "instance": [images, channels]}
        self._shape = of_channels.get(self.mode, [images, *pixels])

    def norm(
        self, epsilon: float = 0, kind: int | None = None, activation: _core.Activation | None = None
    ) -> _core.Norm:
        parameter_type = self._home.view.type if kind is None else kind
        return _core.Norm(NORMS.index(self.mode), self._groups, epsilon, parameter_type, activation)

    def take(self, name: str, pair: Any, types: Sequence[int], *, writable: bool = False) -> tuple[Array, Array]:
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise Error(f"{name} is of type {type(pair).__name__}, but must be a pair: the mean and the variance")
        mean = self._home.packed(f"the mean of {name}", pair[0], self._shape, types, writable=writable)
        return mean, self._home.packed(f"the variance of {name}", pair[1], self._shape, [mean.type], writable=writable)

    def new_statistics(self) -> tuple[Statistics, tuple[Array, Array]]:
        kind = self._home.sum_type
        statistics = Statistics(self._home.empty(self._shape, kind), self._home.empty(self._shape, kind))
        return statistics, self.take("statistics", statistics, [kind], writable=True)


class _Norm:
    """The checked arguments that the forward and the backward pass share."""

    def __init__(self, x: Any, weight: Any, bias: Any, options: NormOptions) -> None:
        self.home = home = Home("x", x, options.get("stream"))
        self.shape = home.view.shape
        self.sets = Sets(home, self.shape, options.get("mode", "batch"), options.get("groups", 1))
        types = [home.view.type, home.sum_type]
        weights = None if weight is None else home.packed("weight", weight, self.shape[1:2], types)
        biases = (
            None if bias is None else home.packed("bias", bias, self.shape[1:2], [weights.type] if weights else types)
        )
        self.parameter_type = (weights or biases or home.view).type
        self.epsilon = real("epsilon", options.get("epsilon", 1e-5))
        activation = optional_activation("activation", options.get("activation"), options.get("activation_parameter"))
        residual, given = options.get("residual"), options.get("statistics")
        self.residual = None if residual is None else home.tensor("residual", residual, self.shape)
        self.has_statistics = given is not None
        mean, variance = (
            self.sets.take("statistics", given, [home.sum_type])
            if self.has_statistics
            else self.sets.new_statistics()[1]
        )
        descriptor = self.sets.norm(self.epsilon, self.parameter_type, activation)
        self.call = _core.NormCall(descriptor, home.view, weights, biases, mean, variance, home.workspace, home.stream)

    def new_parameter(self, is_wanted: bool) -> tuple[Any, Array | None]:
        if not is_wanted:
            return None, None
        array = self.home.empty(self.shape[1:2], self.parameter_type)
        return array, self.home.packed("a gradient", array, self.shape[1:2], [self.parameter_type], writable=True)


@keywords()
def norm_statistics(x: Any, *, mode: str = "batch", groups: int = 1, stream: int | None = None) -> Statistics:
    """The mean and the biased variance that a norm would find in x: float32, or float64 for such data.

    For "rms" the mean is 0, and the variance is the mean square.
    """
    home = Home("x", x, stream)
    sets = Sets(home, home.view.shape, mode, groups)
    statistics, views = sets.new_statistics()
    _core.NormCall(sets.norm(), home.view, None, None, *views, home.workspace, home.stream).find_statistics()
    return statistics


@keywords(NormOptions)
def norm(
    x: ArrayT,
    weight: Any = None,
    bias: Any = None,
    *,
    running: tuple[Any, Any] | None = None,
    momentum: float = 0.1,
    out: ArrayT | None = None,
    **options: Unpack[NormOptions],
) -> ArrayT:
    """activation(weight * (x - mean) / sqrt(variance + epsilon) + bias + residual).

    The mean and the variance are x's own, unless `statistics` gives them. `running` is a batch norm's running mean and
    variance, which the call then updates as PyTorch does.
    """
    work = _Norm(x, weight, bias, options)
    y, y_view = work.home.output(out, work.shape)
    if running is not None:
        if work.has_statistics or work.sets.mode != "batch":
            raise Error(
                "running is updated by a batch norm that finds its own statistics: to use it, pass it as statistics"
            )
        views = work.sets.take("running", running, [work.home.view.type, work.home.sum_type], writable=True)
        work.call.train(work.residual, y_view, *views, real("momentum", momentum))
    elif work.has_statistics:
        work.call.apply(work.residual, y_view)
    else:
        work.call.forward(work.residual, y_view)
    return cast(ArrayT, y)


def _gradient_reads_output(options: NormOptions) -> bool:
    """Whether the activation's derivative follows from its output, which then stands in for the residual."""
    mode, parameter = options.get("activation"), options.get("activation_parameter")
    return mode in ("relu", "clipped_relu") or (mode == "leaky_relu" and (parameter is None or parameter > 0))


@keywords(NormOptions)
def norm_backward(
    dy: Any,
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool | None = None,
    **options: Unpack[NormOptions],
) -> NormGradients:
    """The gradients of `norm` with the same arguments.

    With `statistics`, `training` must say whether they are x's own (True), or constants such as running ones (False).
    """
    work = _Norm(x, weight, bias, options)
    home, is_training = work.home, training is None or flag("training", training)
    if work.has_statistics and training is None:
        raise Error("statistics need training=True if they are x's own, or training=False if they are constants")
    if not is_training and (not work.has_statistics or work.sets.mode in ("layer", "rms")):
        raise Error("training=False needs the statistics of a batch, group or instance norm")
    dy_view = home.tensor("dy", dy, work.shape)
    if not work.has_statistics:
        work.call.find_statistics()
    saved = None if options.get("activation") in (None, "identity") else work.residual
    if saved is not None and _gradient_reads_output(options):
        saved = home.output(None, work.shape)[1]
        work.call.apply(work.residual, saved)
    dx, dx_view = home.output(None, work.shape)
    dz, dz_view = (None, None) if work.residual is None else home.output(None, work.shape)
    dweight, dweight_view = work.new_parameter(weight is not None)
    dbias, dbias_view = work.new_parameter(bias is not None)
    if is_training:
        work.call.backward(dy_view, saved, dz_view, dx_view, dweight_view, dbias_view)
    else:
        shape = [2, *work.shape[work.sets.mode == "batch" : 2]]
        sums = home.packed("sums", home.empty(shape, home.sum_type), shape, [home.sum_type], writable=True)
        plain = work.sets.norm(work.epsilon, work.parameter_type)
        work.call.find_sums(dy_view, saved, dz_view or dx_view, sums)
        work.call.apply_sums(plain, sums, dz_view or dx_view, dx_view, dweight_view, dbias_view)
    return NormGradients(dx, dweight, dbias, dz)
