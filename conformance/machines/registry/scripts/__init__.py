"""Scripted scenarios for the part `durable-rows`.

The replica cluster checks properties that hold under any interleaving, so it can rarely require one
exact result. A scenario sets up a single state on new registries and in-memory stores, and can.

    scenario      `ScriptedScenario`, and `ScenarioExamples`, which makes them a clause's example
    context       `ScriptContext`: the stores, setup steps and assertions of one run
    interceptor   `StoreInterceptor`: faults and callbacks at named store calls

Every other module holds scenarios, each group followed by its clause. Replay files store a
scenario's function name, parameter names and parameter values, so none of these may change.
"""
