"""What is there to show the product: the demo, its synthetic history and the local game day."""
