"""Train small additions to a bundle. The model itself stays frozen."""
