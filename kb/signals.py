"""What the knowledge base tells the apps above it."""

from django.dispatch import Signal

# Inside the transaction, once the incident and its nodes are stored or changed in any way.
# Arguments: incident, created.
incident_changed = Signal()

# Inside the transaction, once a node has passed a check. Arguments: check.
node_passed_check = Signal()

# Inside the transaction, after a bulk import or removal that sent no `incident_changed`.
# Arguments: fleet.
history_changed = Signal()
