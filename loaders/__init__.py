"""The loader core. Nothing under this package imports ComfyUI."""
