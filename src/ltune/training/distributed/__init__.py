"""Several devices and nodes: sharding, launchers, and stopping together."""
