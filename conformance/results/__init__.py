"""From executions to clause credit, failures and a verdict."""
