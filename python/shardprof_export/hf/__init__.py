"""What the sources that use the Hugging Face hub or transformers share."""
