"""Shared code of the parts that drive background-agent registries.

"parked-claims" and "cycle-sequences" run replicas over the user's stores. In dependency order:

    store_model    the stores' contents, derived from the committed calls
    entities       agents, replicas, runs and tickets
    hooks          the events that a checker can subscribe to
    cluster        executes operations on replicas, and dispatches events to checkers
    operations     the requests that a host makes of a registry
    transitions    classifies row changes
    driver         brings an agent to a given state, and composes operations
    part           the rules of both parts

Each part's checkers and clauses are in the package of its machine.

"durable-rows" and "live-handles" call no store of the user's, so they run only for a port:

    port           a proxy that detects the members that a port lacks
    scripts        the scripted scenarios of "durable-rows"
"""
