"""`AgentRegistry`, assembled from the parts in this package."""

from pytest_sema.reference.registry.delivery import Delivery
from pytest_sema.reference.registry.durability import Durability
from pytest_sema.reference.registry.reaping import Reaping
from pytest_sema.reference.registry.reconciliation import Reconciliation
from pytest_sema.reference.registry.stopping import Stopping


class AgentRegistry(Stopping, Reconciliation, Reaping, Delivery, Durability):
    """One process's background agents. Registries that share stores are replicas.

    Call it only from its event loop. Every method takes ids and returns values, so another
    implementation with the same public methods can replace it.
    """
