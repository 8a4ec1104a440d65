"""The terms that pages explain where they appear."""

GLOSSARY = {
    "attempt": "One stretch of a run between a start and a stop, on one set of nodes.",
    "availability": "The share of time that a job is up: MTBF / (MTBF + recovery time).",
    "backtest": "Each policy replayed on this fleet's history, a day at a time, seeing only the "
    "past. Coverage is the share of time that its pool was large enough.",
    "budget": "The time that a phase of an incident may take. An incident keeps the budget that "
    "held when it happened.",
    "daly": "The checkpoint interval that loses the least time, given how long a save blocks "
    "training and how often the job fails. Young's formula is its first approximation.",
    "double-run": "The same training steps run twice from one checkpoint and compared bit for "
    "bit. A difference that repeats points to silent data corruption.",
    "down with a fault": "Nodes that an incident names and that are not yet cleared. A node that "
    "was only taken out by hand has not failed, and is not counted. The map shows every state.",
    "drill": "A real restore. A load drill puts every tensor on a device; a resume drill runs the "
    "training script from the checkpoint and compares its next steps with the witness.",
    "error budget": "The lost time that the ETTR objective allows, less what has been lost.",
    "ettr": "Effective training time ratio: productive time over all the time a run wanted to "
    "train. Planned and manual stops count on neither side.",
    "fingerprint": "Device model, torch, toolkit, threads and parallel layout. Results can be "
    "expected to match bit for bit only under the same fingerprint.",
    "game day": "A rehearsal: faults are injected on purpose, and detection and recovery are timed "
    "against their budgets. Its incidents stay out of MTBF and ETTR.",
    "hot spare": "A healthy, checked node held in reserve to replace a failed one at once.",
    "ladder of proof": "Four ever stronger checks of a checkpoint: its bytes, its contents, a load "
    "onto a device, and a real resume.",
    "lineage": "The chain of checkpoints that a run's present state descends from, through every "
    "resume and rollback.",
    "mtbf": "Mean time between failures. A job on N nodes fails N times as often as one node.",
    "recipe": "A training command in a worker's configuration. Drills and double-runs run it.",
    "resume point": "The newest checkpoint in the run's lineage that is verified, untainted and "
    "has no failed drill.",
    "rollback horizon": "How far back the oldest usable checkpoint reaches. Corruption found later "
    "than this cannot be undone.",
    "sdc": "Silent data corruption: hardware that computes wrong numbers and reports no error.",
    "signature": "A pattern that recognises a cause in a log.",
    "taint": "A checkpoint is tainted if any of the training that led to it ran while silent "
    "corruption or a numerical fault may have been at work. No job resumes from it automatically.",
    "tier": "Where a copy lives: in memory, on a node's own disk, or in remote storage.",
    "witness": "What the original run recorded for a few steps after a save: loss, learning rate, "
    "and digests of batches and weights. A resume drill must reproduce it.",
}
