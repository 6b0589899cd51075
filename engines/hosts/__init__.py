"""Other trainers, writing through our engines: Lightning, the Hugging Face Trainer and DeepSpeed."""
