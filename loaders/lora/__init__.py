"""LoRAs: parse a dialect, match it to weights, compute a delta."""
