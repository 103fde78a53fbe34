"""How a stored layer holds its recurrence: as one node, whose function takes the flat rows of several sequences."""

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto

from lazyllm_runtime.backends.batch import ForwardBatch

RECURRENCE_DOMAIN = "lazyllm.recurrence"
STARTS, STATE = "starts", "recurrent_state"


def is_recurrent(layer: GraphProto) -> bool:
    return any(node.domain == RECURRENCE_DOMAIN for node in layer.node)


def recurrence_node(layer: GraphProto) -> NodeProto:
    """(inputs, taps, any gates, starts, state) -> (context, state)"""
    nodes: list[NodeProto] = [node for node in layer.node if node.domain == RECURRENCE_DOMAIN]
    return nodes[0]


def starts_of(batch: ForwardBatch) -> NDArray[np.int32]:
    return np.array([*(rows.start for rows in batch.rows), len(batch)], np.int32)
