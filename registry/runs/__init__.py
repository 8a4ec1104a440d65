"""What is done to a run as a whole: moving its files, archiving it and deleting it."""
