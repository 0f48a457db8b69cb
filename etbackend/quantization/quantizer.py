"""`Quantizer`: a torchao quantizer that follows from a backend's declarations."""

from collections.abc import Iterable, Mapping

from executorch.exir.backend.partitioner import Partitioner
from torch import fx
from torchao.quantization.pt2e import quantizer as ao

from etbackend.backend.base import Backend
from etbackend.backend.schemes import Scheme
from etbackend.errors import EtBackendError
from etbackend.lowering import sharing, tracing
from etbackend.quantization import annotating, choosing, observers, training
from etbackend.quantization.places import Places, plan_in
from etbackend.quantization.preparing import Preparation
from etbackend.quantization.selecting import Selector

_OBSERVERS = {
    "minmax": observers.MinMax,
    "histogram": observers.Histogram,
    "moving_average": observers.MovingAverage,
}


class Quantizer(ao.Quantizer):
    """Legalizes a model for a backend, and annotates what that takes in integers.

    Give it to torchao's `prepare_qat_pt2e`, train what that returns, and call `convert_pt2e`.
    Batch norms are folded at their running statistics, and the folded weights are what trains.

    Args:
        backend: A `Backend`, or the `AutoTagPartitioner` that will lower the result.
        in_float: As for `quantize`.
        prefer: As for `quantize`.
        observer: "moving_average" follows a model as it trains, "minmax" spans all that it sees,
            and "histogram" clips outliers.
        qat: Whether the prepared model rounds as it runs. Turn it off for `prepare_pt2e`.
    """

    def __init__(
        self,
        backend: Backend | Partitioner,
        *,
        in_float: Selector | Iterable[Selector] = (),
        prefer: Scheme | Mapping[Selector, Scheme] | None = None,
        observer: str = "moving_average",
        qat: bool = True,
    ) -> None:
        super().__init__()
        if observer not in list(_OBSERVERS):
            raise EtBackendError(
                f"There is no observer {observer!r}. Choose from {', '.join(_OBSERVERS)}."
            )
        self.request = choosing.Request.of(backend, in_float, prefer)
        self._observer, self._qat = _OBSERVERS[observer], qat

    @tracing.exclusively()
    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        """Return the model in the operators that the backend takes."""
        aten = training.export_for_inference(model)
        edge = Preparation({"forward": aten}, self.request).legalized()["forward"]
        chosen = choosing.choose(edge, self.request.target, {})
        choosing.warn_if_empty([chosen])
        module = training.trainable(choosing.as_module(chosen, aten, {}), chosen, model)
        sharing.note_constants(module, aten)
        return module

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        """Annotate what `transform_for_annotation` returned."""
        annotating.with_observers(model, Places(plan_in(model)), self._observer, self._qat)
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Do nothing: the backend's checks have chosen what is annotated."""
