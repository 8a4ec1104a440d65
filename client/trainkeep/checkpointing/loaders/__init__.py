"""What it takes to stop a data loader at any batch, and go on from there in another process."""
