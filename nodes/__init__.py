"""The ComfyUI nodes: schema in, core call, report out."""
