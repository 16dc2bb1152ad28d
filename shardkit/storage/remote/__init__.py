"""Object stores, through obstore, and web servers and the Hugging Face Hub, through requests."""
