"""Watch this node for faults, to see them before a collective times out."""

from trainkeep.node_health.fault import Fault
from trainkeep.node_health.watching import NodeHealth

__all__ = ["Fault", "NodeHealth"]
