"""Bounds on what a file may ask of us, each well above any real file."""

HEADER_BYTES = 100_000_000  # safetensors' own bound; also used for an index or a config
TENSORS = 200_000
SHARDS = 10_000
JSON_VALUES = 4_000_000
NAME_LENGTH = 1_024
DIMENSIONS = 16
EXTENT = 2**62  # a tensor's values, or an offset
