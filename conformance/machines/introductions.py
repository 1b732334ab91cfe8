"""The introduction of each runtime component's spec page, by component name."""

from pytest_sema.conformance.contract import Introduction

_REPAIR_LOOP = """\
```mermaid
stateDiagram-v2
    state "checking isolation" as checking
    state "oracle.unprotected" as unprotected
    [*] --> checking
    checking --> unprotected: the worker can reach the grader
    checking --> gave_up: a ceiling is already reached
    checking --> working
    working --> suspended: the worker waits at a checkpoint
    suspended --> checking: resumed, with the same count
    working --> grading: the worker ends
    grading --> working: failed, so a fix turn, or at the maximum one clean restart
    grading --> candidate_only: passed
    grading --> needs_human_oracle: there is no oracle
    grading --> gave_up: attempts, money or time are used up
```

Only a verdict adds to the attempt count. A call that suspends returns `gave_up` with the code
`repair.suspended` and the checkpoint's token, from which a later call resumes."""

_AGENT_LIFECYCLE = """\
```mermaid
stateDiagram-v2
    state "parked and reserved" as reserved
    state "completed, failed or killed" as finished
    [*] --> running: register, with seq 1
    running --> finished: settle, stop, or found stale
    running --> parked: park on a checkpoint
    parked --> reserved: claim_parked
    reserved --> parked: rolled back while the checkpoint is pending
    reserved --> running: consume_parked, and seq + 1
    parked --> finished: stopped, or the checkpoint is gone
    reserved --> finished: stopped, or the resume was given up after the decision
    finished --> running: revive, and seq + 1
    finished --> [*]: reap
```

A reserved row still has the status `parked`, and carries a `parkClaimId`."""

COMPONENT_INTRODUCTIONS = {
    "workflow_engine": Introduction(
        "The workflow engine",
        "It runs a script of agents, and resumes one from its [journal](journal.md).",
    ),
    "repair_loop": Introduction(
        "The repair loop",
        "It alternates worker attempts and oracle verdicts until a pass or a ceiling. Its counts "
        f"survive a suspension in a [checkpoint](checkpoints.md).\n\n{_REPAIR_LOOP}",
    ),
    "repair_resume": Introduction(
        "Resuming a repair",
        "It finishes the attempt that a [repair loop](repair_loop.md) left suspended, and "
        "continues. The declarations leave this to their caller, so this project defines it.",
    ),
    "auto_accept_guard": Introduction(
        "The auto-accept guard",
        "It decides whether a caller of the [repair loop](repair_loop.md) may consider "
        "accepting a change without review.",
    ),
    "with_retry": Introduction(
        "Retry",
        "It repeats an operation that fails with a listed code, up to a number of attempts.",
    ),
    "session_ledgers": Introduction(
        "Sessions' ledgers",
        "A table with one [retain ledger](retain_ledger.md) for each session, for children that "
        "outlive the run that spawned them.",
    ),
    "retain_ledger": Introduction(
        "The retain ledger",
        "It keeps finished children resumable, for a limited time and up to a limited number.",
    ),
    "registry": Introduction(
        "The background-agent registry",
        "It tracks each agent through its cycles, on replicas that share an "
        f"[agent store](agents.md).\n\n{_AGENT_LIFECYCLE}",
    ),
}
