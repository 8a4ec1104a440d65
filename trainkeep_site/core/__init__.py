"""What every other package of the server builds on. It imports none of them."""
