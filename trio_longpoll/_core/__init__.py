"""The change set, its listeners and leases. Imports only trio, trio-util and attrs."""
