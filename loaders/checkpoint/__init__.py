"""Finding a set of files, reading their headers, and reading or writing their tensors."""
