"""The LoRAs on a model, written as one LoRA file."""
