"""From files to a MODEL, a CLIP or a VAE."""
