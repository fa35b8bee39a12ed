"""A MODEL or a CLIP in as a component, and results out as a patcher or as files."""
