"""Block Offload Loader: the host moves the weights, or our ring does."""
