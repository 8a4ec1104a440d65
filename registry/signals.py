"""What the registry tells the apps above it. Each is sent inside the transaction."""

from django.dispatch import Signal

# A reported attempt started, changed or ended. Arguments: attempt, created.
attempt_changed = Signal()

# Its status changed after registration. Arguments: checkpoint, previous.
# Registration sends nothing, to stay quick; the first verification follows within moments.
checkpoint_status_changed = Signal()

# One copy turned out corrupt or missing, even if others are sound. Arguments: copy.
copy_failed = Signal()

# A checkpoint of the run stopped or started being safe through taint, a drill or loss, or an
# operator moved the resume point. Arguments: run.
safety_changed = Signal()

# Taint that trainkeep raised by itself waits for a person. Arguments: incident, scope.
taint_waiting = Signal()

# A run's stored resume answer has a new outcome, such as "unsafe". Arguments: run, outcome,
# previous.
resume_outcome_changed = Signal()
