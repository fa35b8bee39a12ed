"""Running a model whose blocks do not fit on the device: find them, place them, and stream them through slots."""
