"""The back end of `torch.compile`. PyTorch finds it by its entry point; nothing else imports it."""
