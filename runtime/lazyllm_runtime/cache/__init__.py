"""The KV pool, the Aux Cache and the prefix cache."""
