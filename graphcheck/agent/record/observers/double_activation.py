"""A loss function that begins with an activation, and is given the result of that same activation."""

from __future__ import annotations

from typing import Any

from graphcheck.agent.record.observers._observer import Observer, OpCall, producer_of
from graphcheck.base import op_names


def observe(call: OpCall) -> dict[str, Any] | None:
    producer = producer_of(call.argument(0, "input"), skipping=op_names.KEEP_VALUES)
    if producer is None or producer.name != op_names.LOSSES_ON_LOGITS[call.name]:
        return None
    return {"activation": producer.name, "applied_at": producer.site}


OBSERVER = Observer(ops=op_names.LOSSES_ON_LOGITS.keys(), observe=observe)
