"""The store has no models, but Django tells only apps that have this module of a `migrate`."""
