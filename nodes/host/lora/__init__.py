"""LoRAs on a MODEL or a CLIP: merged by the host, or as sidecars, which can follow the steps."""
