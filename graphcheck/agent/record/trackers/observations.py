"""Shows a call to the observers that want its op, and turns their facts into events."""

from __future__ import annotations

from dataclasses import dataclass

from graphcheck.agent.record import observers
from graphcheck.agent.record.observers._observer import OpCall
from graphcheck.agent.record.readers import stacks
from graphcheck.agent.record.readers.functions import tensors_in
from graphcheck.agent.record.state.graph import roots_of
from graphcheck.agent.record.state.sink import Sink
from graphcheck.base.events import Observed


@dataclass(eq=False)
class Observations:
    """Stands between the function mode and the observers, so that an observer needs to know of no other part."""

    _sink: Sink

    def __post_init__(self) -> None:
        self._by_op = observers.by_op()
        self.ops = self._by_op.keys()

    def saw(self, call: OpCall) -> None:
        for name, observer in self._by_op[call.name].items():
            facts = observer.observe(call)
            site = stacks.resolve(stacks.capture()) if facts is not None else None
            if facts is None or site is None:
                continue
            event = Observed(name, call.name, site, facts)
            if observer.only_if_trained:
                self._emit_in_backward(event, call)
            else:
                self._sink.emit(event)

    def _emit_in_backward(self, event: Observed, call: OpCall) -> None:
        emit = self._sink.guarded(lambda _gradients: self._sink.emit(event))
        for node in dict.fromkeys(roots_of(tensors_in((call.result,)))):
            node.register_prehook(emit)
