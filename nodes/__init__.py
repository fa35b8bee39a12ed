"""The ComfyUI nodes: schema in, core call, report out.

A node imports what only its work needs when it first runs, so that the pack adds little to ComfyUI's start.
"""
