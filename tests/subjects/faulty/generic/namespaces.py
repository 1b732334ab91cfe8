"""Stores of every kind on one in-process server, whose destructive calls omit the namespace."""

from pytest_sema import reference
from tests.support.faults import register_store_fault

STORE_CLASSES = {
    "journal": reference.InMemoryWorkflowJournalStore,
    "runs": reference.InMemoryWorkflowRunStore,
    "checkpoints": reference.InMemoryCheckpointStore,
    "agents": reference.InMemoryBackgroundAgentStore,
    "tool_results": reference.InMemoryToolResultStore,
}
SWEEP_POLICIES = [
    ("runs", "max_age_ms"),
    ("runs", "keep"),
    ("agents", "max_age_ms"),
    ("agents", "keep"),
    ("agents", "stale_running_max_age_ms"),
]


class Server:
    """`stores` holds one store for each namespace. `destructive_calls` logs their method names."""

    def __init__(self, kind):
        self.kind, self.stores, self.destructive_calls = kind, {}, []

    def get_store(self, namespace):
        return self.stores.setdefault(namespace, STORE_CLASSES[self.kind]())


class Namespaced:
    """A correct handle on one namespace of `server`."""

    shared = "process"

    def __init__(self, server, namespace):
        self.server, self.namespace = server, namespace

    def __getattr__(self, name):
        member = getattr(self.server.get_store(self.namespace), name)
        return self.run_sweep if name == "reap" else member

    def run_sweep(self, scope, now, **policy):
        self.server.destructive_calls.append("reap")
        return self.server.get_store(self.namespace).reap(scope, now, **policy)

    def close(self):
        pass

    def destroy(self):
        self.server.destructive_calls.append("destroy")
        self.server.stores.pop(self.namespace, None)


class DestroyingEveryNamespace(Namespaced):
    def destroy(self):
        super().destroy()
        self.server.stores.clear()


class SweepingEveryNamespace(Namespaced):
    def __init__(self, server, namespace, argument):
        super().__init__(server, namespace)
        self.argument = argument

    def run_sweep(self, scope, now, **policy):
        deleted_count = super().run_sweep(scope, now, **policy)
        for namespace, store in self.server.stores.items():
            if namespace != self.namespace and self.argument in policy:
                store.reap(scope, now, **{self.argument: policy[self.argument]})
        return deleted_count


def bind_server(store_class, server, **options):
    def open_store(namespace):
        return store_class(server, namespace, **options)

    open_store.__name__ = "_".join([server.kind, store_class.__name__, *options.values()])
    return open_store


for kind in STORE_CLASSES:
    register_store_fault(f"{kind}.namespace.destroy-isolated")(
        bind_server(DestroyingEveryNamespace, Server(kind))
    )
for kind, argument in SWEEP_POLICIES:
    factory = bind_server(SweepingEveryNamespace, Server(kind), argument=argument)
    register_store_fault(f"{kind}.namespace.sweep-isolated")(factory)
