"""Language models from files that hold only weights and settings: GGUF, and checkpoints in safetensors."""
